import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stallscope.store.layout import RunFolder
from tests.support.sandbox import STALLSCOPE, Sandbox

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


@pytest.fixture(scope="session")
def stallscope(model, tmp_path_factory):
    """Runs a command on the model, where Ray can reach nothing outside, and returns the run folder that it made."""

    def run(command, *arguments, env=None):
        folder = tmp_path_factory.mktemp(command)
        shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)
        with Sandbox() as sandbox:
            env = model | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"} | (env or {})
            done = sandbox.run(*STALLSCOPE, command, "--out", "run", *arguments, cwd=folder, env=env, timeout=600)
        logs = "".join(path.read_text()[-3000:] for path in folder.glob("run/trials/*/logs/*"))
        assert done.returncode == 0, done.stderr[-3000:] + logs
        return folder / "run"

    return run


def rank_records(run, trial="c00-r0"):
    return [json.loads(path.read_text()) for path in RunFolder(run).trial(trial).rank_records()]
