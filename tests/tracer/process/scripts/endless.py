"""Marks steps with no torch until the file `stop` appears, and logs when each ended. $HANDLER raises on SIGTERM."""

import os
import signal
import time

import stallscope

if "HANDLER" in os.environ:
    signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
with open("steps.log", "w", buffering=1) as log:
    while not os.path.exists("stop"):
        time.sleep(0.06)  # the guilty line
        stallscope.step()
        print(time.time(), file=log)
