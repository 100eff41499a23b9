"""GPU probes. Each is a script that needs only torch, runs in a process of its own and prints one JSON object.

The object has `probe`, and either its results or `skipped` with the reason.
"""

PROBES = ("cuda_context", "copy_bandwidth", "copy_overlap")
