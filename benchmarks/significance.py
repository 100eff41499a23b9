"""python -m benchmarks.significance

How often `compare` calls identical configs different, and how often it finds a 20% slowdown, at three repeats.
Comparisons are drawn from one pool of real trials.
"""

import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.accuracy.impose import JOB, data_for
from benchmarks.launch import run_job
from stallscope.analysis import statistics
from stallscope.analysis.report import build_report

REPEATS, STEPS, POOL, DRAWS = 3, 60, 18, 1000
SLOWDOWN = 0.2


def step_times(run: Path) -> list[float]:
    return [trial["step_ms"] for trial in build_report(run)["trials"]]


def called_significant(base: list[float], new: list[float]) -> bool:
    return bool(statistics.significant([statistics.change(base, new)])[0])


def main() -> int:
    job = ["digits", data_for("digits"), "--steps", STEPS + 1]
    with tempfile.TemporaryDirectory() as scratch:
        plain, slowed = Path(scratch, "plain"), Path(scratch, "slowed")
        for _ in range(REPEATS):
            run_job(JOB, job, plain, steps=STEPS)
        pause_ms = SLOWDOWN * fmean(step_times(plain))
        for _ in range(POOL - REPEATS):
            run_job(JOB, [*job, "--pause-ms", pause_ms], slowed, steps=STEPS)
            run_job(JOB, job, plain, steps=STEPS)
        same, slower = step_times(plain), step_times(slowed)

    draw = random.Random(0)
    pairs = (draw.sample(same, 2 * REPEATS) for _ in range(DRAWS))
    false = fmean(called_significant(both[:REPEATS], both[REPEATS:]) for both in pairs)
    found = fmean(called_significant(draw.sample(same, REPEATS), draw.sample(slower, REPEATS)) for _ in range(DRAWS))
    print(f"{len(same)} trials of {fmean(same):.1f} ms a step, standard deviation {stdev(same) / fmean(same):.1%}")
    print(f"{len(slower)} trials that are {fmean(slower) / fmean(same) - 1:.1%} slower")
    print("met   " if false <= 0.09 else "MISSED", f"identical configs called significant: {false:.1%} (target 9%)")
    print("met   " if found >= 0.8 else "MISSED", f"the slowdown detected: {found:.1%} (target 80%)")
    return 0 if false <= 0.09 and found >= 0.8 else 1


if __name__ == "__main__":
    sys.exit(main())
