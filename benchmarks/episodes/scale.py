"""What following a synthetic job of 1,024 ranks costs."""

from pathlib import Path

import numpy as np

from benchmarks.synthetic import WARMUP, Job, write_run
from stallscope.store.layout import RunFolder
from stallscope.store.parquet import write_table

from .replay import Replay

RANKS, STEP_MS, SECONDS = 1024, 100, 50
_SLOW_RANK = 700
_SETTLED_S = 15  # by then the first steps are complete
_PHASES = ("data", "forward", "backward", "comm", "host")  # a step has a row of stacks for each


def share_of_a_core(scratch: Path) -> float:
    """CPU time for each second of the job. Its steps, collectives, batches and stacks all arrive."""
    steps = SECONDS * 1000 // STEP_MS
    job = Job(ranks=RANKS, compute_ms=0.8 * STEP_MS, faults_ms={"host": 0.16 * STEP_MS}, faulty_rank=_SLOW_RANK)
    stored = write_run(scratch / "stored", [job], steps)
    _add_stacks(stored, WARMUP + steps)
    replay, spent_s = Replay(stored, scratch / "live"), 0.0
    for now_s, update, cpu_s in replay.followed():
        spent_s += cpu_s * (now_s >= _SETTLED_S)
        if now_s >= SECONDS - 1:
            if update.slowest[0].rank != _SLOW_RANK or not update.lines:
                raise RuntimeError(f"the slow rank or its line was not found: {update.slowest}, {update.lines}")
            break
    return spent_s / (SECONDS - _SETTLED_S)


def _add_stacks(run: Path, steps: int) -> None:
    trial, count = RunFolder(run).trials()[0], len(_PHASES)
    frames = {"frame": range(count), "file": ["train.py"] * count, "line": range(10, 10 + count)}
    frames |= {"function": ["main"] * count, "module": ["__main__"] * count, "origin": ["user"] * count}
    stacks = {"step": np.arange(steps).repeat(count), "phase": _PHASES * steps, "frame": np.tile(range(count), steps)}
    stacks |= {"thread": ["<training>"] * count * steps, "state": ["running"] * count * steps}
    stacks |= {"weight_ns": np.full(count * steps, STEP_MS * 10**6 // count)}
    for rank in range(RANKS):
        write_table(trial.table("frames", rank), "frames", {"rank": [rank] * count, **frames})
        write_table(trial.table("stacks", rank), "stacks", {"rank": np.full(count * steps, rank), **stacks})
