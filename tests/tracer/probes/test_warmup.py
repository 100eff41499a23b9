"""The default warm-up of real ranks."""

from pathlib import Path

import pandas as pd
import pytest

from benchmarks.launch import run_job

SCRIPT = Path(__file__).parents[1] / "scripts" / "deep_queue.py"


@pytest.mark.parametrize(
    ("length", "steps", "given", "warmup"),
    [(60, 40, None, 17), (60, 20, None, 10), (24, None, None, 12), (60, 40, 3, 3)],
)
def test_the_default_outlasts_the_queue_and_leaves_half_of_the_steps(tmp_path, length, steps, given, warmup):
    assert run_job(SCRIPT, [str(length)], tmp_path / "run", ranks=1, steps=steps, warmup=given) == [0]
    stored = pd.read_parquet(tmp_path / "run/trials/c00-r0/steps")
    assert (len(stored), stored["warmup"].sum()) == (steps or length, warmup)
