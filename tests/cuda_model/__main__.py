"""python -m tests.cuda_model [COMMAND...]: builds the model if need be, and runs the command on its GPUs."""

import os
import sys

from .build import environment, unavailable

if reason := unavailable():
    sys.exit(f"error: {reason}")
variables = environment()
if command := sys.argv[1:]:
    os.execvpe(command[0], command, os.environ | variables)
