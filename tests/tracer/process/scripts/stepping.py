"""Marks as many steps as its first argument says, with no torch, and exits with $EXIT."""

import os
import subprocess
import sys
import time

import stallscope

for step in range(int(sys.argv[1])):
    stallscope.step()
    if step % 100 == 99:
        time.sleep(0.05)  # the tracer writes its rows out this often
subprocess.run(os.environ.get("AT_END", "true"), shell=True, check=True)
print("trained")
sys.exit(int(os.environ.get("EXIT", 0)))
