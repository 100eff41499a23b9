import os
import subprocess
import sys
from pathlib import Path

import pytest

from .build import environment, unavailable

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture(scope="session")
def model():
    """The variables with which a new process sees two modelled GPUs."""
    if reason := unavailable():
        pytest.skip(reason)
    return environment() | {"CUDA_VISIBLE_DEVICES": "0,1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="session")
def python(model):
    """Runs Python on the model with these arguments, and returns the finished process."""

    def run(*arguments, env=None, check=True):
        command, variables = [sys.executable, *map(str, arguments)], os.environ | model | (env or {})
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
        assert not (check and done.returncode), done.stdout[-3000:] + done.stderr[-3000:]
        return done

    return run
