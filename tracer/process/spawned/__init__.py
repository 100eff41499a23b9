"""Scripts that start their own ranks, as with `mp.spawn` or Lightning's launcher.

The tracer follows the script into its child processes. One becomes a rank when it joins a process group.
"""
