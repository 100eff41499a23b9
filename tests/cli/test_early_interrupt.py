"""Ctrl-C while the program is still loading."""

import signal
import subprocess
import sys

import pytest

INTERRUPTED = """
import os, runpy, sys

module = sys.argv.pop(1)
sys.addaudithook(lambda event, args: event == "import" and args[0] == module and os.kill(os.getpid(), 2))
runpy.run_module("stallscope", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["signal", "logging", "dataclasses", "stallscope.schema"])
@pytest.mark.parametrize("command", ["trace", "report"])
def test_it_ends_by_the_signal_with_no_traceback(module, command):
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED, module, command, "--help"],
        capture_output=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )
    assert (done.returncode, done.stderr) == (-signal.SIGINT, b"")
