"""Any command as a job: a shell script, a launcher, an entry point, or plain `python train.py`.

The command gets `hook/` at the front of its PYTHONPATH. Each Python process below it then loads `sitecustomize` from
there, and starts again under the tracer if it may be a rank. Nothing is installed, and no file of the user's changes.
"""
