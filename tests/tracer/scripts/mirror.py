"""Prints what a script can see of how it was started, then ends as its first argument says."""

import atexit
import json
import os
import signal
import sys

seen = {
    "argv": sys.argv,
    "path": sys.path,
    "name": __name__,
    "file": __file__,
    "spec": __spec__,
    "globals": sorted(globals()),
    "is_main": sys.modules["__main__"].__dict__ is globals(),
    "loaded": sorted({"torch", "pandas", "pyarrow", "numpy", "ray", "typer"} & set(sys.modules)),
    "cwd": os.getcwd(),
}
print(json.dumps(seen))
atexit.register(print, "exit handler ran")
if sys.argv[1].startswith("SIG"):
    sys.stdout.flush()
    signal.raise_signal(signal.Signals[sys.argv[1]])
if sys.argv[1] == "raise":
    raise KeyError("gone")
sys.exit(int(sys.argv[1]) if sys.argv[1].isdigit() else sys.argv[1])
