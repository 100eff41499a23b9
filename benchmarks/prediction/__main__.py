"""python -m benchmarks.prediction [--only TEXT]... [--keep DIR] | --rescore DIR

With --keep, jobs that the folder already holds are not run again. --rescore runs nothing.
"""

import argparse
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from stallscope.analysis.attribution.budget import budget_of
from stallscope.analysis.data.trial import load_run
from stallscope.settings import as_text

from .jobs import JOBS, Job, run, unavailable

REPEATS = 7


def record(job: Job, folder: Path) -> None:
    """The run to predict from and the changed ones take turns, so that the machine's drift falls on all alike."""
    for _ in range(REPEATS):
        run(job, {}, folder / "source")
        for index, change in enumerate(job.changes):
            run(job, change, folder / f"change-{index}")
    (folder / "done").touch()


def steps_ms(*runs: Path) -> list[float]:
    return [budget.step_ms for path in runs for trial in load_run(path).trials if (budget := budget_of(trial))]


def spread(values: list[float]) -> float:
    """The error of taking one repeat as the prediction of the others' mean, in percent."""
    return 100 * fmean(abs(value * (len(values) - 1) / (sum(values) - value) - 1) for value in values)


def score(job: Job, folder: Path) -> Iterator[dict[str, Any]]:
    from stallscope.analysis.predict import predict_run

    for index, change in enumerate(job.changes):
        repeats, answer = steps_ms(folder / f"change-{index}"), predict_run(folder / "source", change)
        truth, declined = fmean(repeats), answer["step_ms"] is None
        yield {
            "job": job.name,
            "change": " ".join(f"{key}={as_text(value)}" for key, value in change.items()),
            "before": answer["recorded_ms"],
            "replay %": 100 * answer["replay"]["error"],
            "predicted": answer["step_ms"],
            "low": answer["low_ms"],
            "high": answer["high_ms"],
            "measured": truth,
            "error %": None if declined else 100 * (answer["step_ms"] / truth - 1),
            "repeats %": spread(repeats),
            "held": not declined and answer["low_ms"] <= truth <= answer["high_ms"],
        }


def summarise(table: pd.DataFrame) -> bool:
    print(table.to_string(index=False, na_rep="declined", float_format="%.1f"), end="\n\n")
    errors, noise = table["error %"].astype(float).abs().fillna(100), table["repeats %"]
    print(f"plain repeats: median {noise.median():.1f}%, 90th percentile {noise.quantile(0.9):.1f}%")
    width = (50 * (table["high"] - table["low"]) / table["predicted"]).median()
    print(
        f"the interval held the truth in {table['held'].sum()} of {len(table)}; its median half-width is {width:.1f}%"
    )
    targets = {
        f"{len(table)} changed configurations (target 20)": len(table) >= 20,
        f"median error {errors.median():.1f}% (target 5%)": errors.median() <= 5,
        f"90th percentile {errors.quantile(0.9):.1f}% (target 12%; a declined one counts as 100%)": (
            errors.quantile(0.9) <= 12
        ),
    }
    for text, met in targets.items():
        print("met   " if met else "MISSED", text)
    return all(targets.values())


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--only", action="append", default=[], help="jobs whose name holds this text")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--rescore", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = options.rescore or options.keep or Path(scratch)
        chosen = [job for job in JOBS if not options.only or any(text in job.name for text in options.only)]
        folders = [(job, root / re.sub(r"\W+", "-", job.name)) for job in chosen]
        for job, folder in folders:
            if options.rescore or (folder / "done").exists():
                continue
            if reason := unavailable(job):
                print(f"skipped {job.name}: {reason}", file=sys.stderr)
                continue
            print(f"running {job.name}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            record(job, folder)
        rows = [row for job, folder in folders if (folder / "done").exists() for row in score(job, folder)]
    return 0 if rows and summarise(pd.DataFrame(rows)) else 1


if __name__ == "__main__":
    sys.exit(main())
