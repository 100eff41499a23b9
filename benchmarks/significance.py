"""python -m benchmarks.significance [DIR]

How often `compare` calls identical configs different, and how often it finds a 20% slowdown, at the default number of
repeats. Comparisons are drawn from one pool of real trials, which DIR keeps.
"""

import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median, stdev

import stallscope
from benchmarks.accuracy.impose import JOB, data_for
from benchmarks.launch import run_job
from stallscope.analysis.comparison import statistics
from stallscope.orchestrator.sweep.keys import DEFAULT_REPEATS as REPEATS

STEPS, ROUNDS, DRAWS = 60, 12, 1000
SLOWDOWN = 0.2
SLOWED = {"in a blocking call": "--pause-ms", "in the model": "--extra-backward-ms"}


def steps_of(run: Path) -> list[float]:
    return stallscope.load(run).trials["step_ms"].tolist()


def record(folder: Path) -> None:
    job = ["digits", data_for("digits"), "--steps", STEPS + 1]
    for _ in range(5):
        run_job(JOB, job, folder / "plain", steps=STEPS)
    extra_ms = SLOWDOWN * median(steps_of(folder / "plain"))
    for _ in range(ROUNDS):
        for flag in SLOWED.values():
            run_job(JOB, [*job, flag, extra_ms], folder / flag.strip("-"), steps=STEPS)
        run_job(JOB, job, folder / "plain", steps=STEPS)


def called_significant(base: list[float], new: list[float]) -> bool:
    return bool(statistics.change(base, new).significant)


def score(folder: Path) -> dict[str, bool]:
    same, draw = steps_of(folder / "plain"), random.Random(0)
    spread = stdev(same) / fmean(same)
    print(f"{len(same)} identical trials: {fmean(same):.1f} ms a step, standard deviation {spread:.1%}")
    pairs = (draw.sample(same, 2 * REPEATS) for _ in range(DRAWS))
    false = fmean(called_significant(both[:REPEATS], both[REPEATS:]) for both in pairs)
    targets = {f"identical configs called significant at {REPEATS} repeats: {false:.1%} (target 9%)": false <= 0.09}
    for where, flag in SLOWED.items():
        slower = steps_of(folder / flag.strip("-"))
        found = fmean(
            called_significant(draw.sample(same, REPEATS), draw.sample(slower, REPEATS)) for _ in range(DRAWS)
        )
        measured = fmean(slower) / fmean(same) - 1
        targets[f"a slowdown {where}, {measured:.1%} as measured, detected: {found:.1%} (target 80%)"] = found >= 0.8
    return targets


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        if not (folder / "plain").exists():
            record(folder)
        targets = score(folder)
    for text, met in targets.items():
        print("met   " if met else "MISSED", text)
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
