"""Runs jobs side by side, so that each is part of the others' noise."""

import multiprocessing
import shutil
from collections.abc import Sequence
from pathlib import Path

from benchmarks.launch import run_job

from .cases import HEALTHY_S, Case

JOB = Path(__file__).with_name("job.py")


def record(cases: Sequence[Case], runs: Path) -> None:
    jobs = [multiprocessing.get_context("fork").Process(target=_run, args=(case, runs)) for case in cases]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    if failed := [case.name for case, job in zip(cases, jobs, strict=True) if job.exitcode]:
        raise RuntimeError(f"{', '.join(failed)} failed: see the logs in {runs}")


def _run(case: Case, runs: Path) -> None:
    """A run has its name only once it is whole."""
    unfinished = runs / f"{case.name}.unfinished"
    shutil.rmtree(unfinished, ignore_errors=True)
    if any(run_job(JOB, case.arguments, unfinished, ranks=case.ranks, steps=None, timeout_s=2 * HEALTHY_S)):
        raise SystemExit(1)
    unfinished.rename(runs / case.name)
