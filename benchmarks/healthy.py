"""python -m benchmarks.healthy [--only TEXT]... [--runs DIR]

How often a healthy job is told that a rank is at fault. With --runs, runs that the folder holds are only scored again.
"""

import argparse
import itertools
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from benchmarks.accuracy.cases import FUNCTION, WORKER
from benchmarks.accuracy.impose import JOB, data_for, read_all
from benchmarks.faults import BusyNeighbours
from benchmarks.launch import run_job
from stallscope.analysis.report.build import build_report

JOBS = {  # the workload, its options, and the ranks
    "digits": ("digits", (), 2),
    "resnet": ("resnet34", (), 2),
    "transformer": ("transformer", FUNCTION, 2),
    "workers": ("digits", WORKER, 2),
    "4-ranks": ("waiting", (), 4),
}
REPEATS = 4
MOST_BLAMED = 1


class Run(NamedTuple):
    job: str
    neighbour: bool
    repeat: int

    @property
    def name(self) -> str:
        return f"{self.job}-{'neighbour' if self.neighbour else 'alone'}-r{self.repeat}"


def record(run: Run, out: Path) -> None:
    workload, options, ranks = JOBS[run.job]
    data, cores = data_for(workload), os.sched_getaffinity(0)
    read_all(data / workload)
    shutil.rmtree(out, ignore_errors=True)
    with ExitStack() as stack:
        if run.neighbour:
            (pid,) = stack.enter_context(BusyNeighbours([min(cores)])).pids
            os.sched_setaffinity(pid, cores)
        if any(run_job(JOB, [workload, data, *options], out, ranks=ranks, steps=None)):
            raise RuntimeError(f"{run.name} failed: see the logs in {out}")
    (out / "done").touch()


def score(run: Run, out: Path) -> dict[str, Any]:
    config = build_report(out)["configs"][0]
    verdict, findings = config["verdict"], config["findings"]
    return {
        "run": run.name,
        "step ms": config["step_ms"],
        "straggler %": 100 * config["budget_ms"]["straggler"] / config["step_ms"],
        "verdict": verdict["cause"] or "cannot tell",
        "findings": " ".join(finding["kind"] for finding in findings),
        "blames a rank": any(each["rank"] is not None for each in (verdict, *findings)),
        "false advice": any(finding["kind"] in ("slow_rank", "uneven_work") for finding in findings),
    }


def summarise(table: pd.DataFrame) -> bool:
    print(table.to_string(index=False, float_format="%.1f"), end="\n\n")
    targets = {
        "blame a rank, in the verdict or in any finding": (table["blames a rank"].sum(), MOST_BLAMED),
        "have the verdict straggler": ((table["verdict"] == "straggler").sum(), 0),
        "are told of a slow rank or of uneven work": (table["false advice"].sum(), 0),
    }
    for text, (count, most) in targets.items():
        print("met   " if count <= most else "MISSED", f"{count} of {len(table)} {text} (target: at most {most})")
    return all(count <= most for count, most in targets.values())


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--only", action="append", default=[], help="runs whose name holds this text")
    parser.add_argument("--runs", type=Path)
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for repeat, job, neighbour in itertools.product(range(REPEATS), JOBS, (False, True)):
            run = Run(job, neighbour, repeat)
            if options.only and not any(text in run.name for text in options.only):
                continue
            out = (options.runs or Path(scratch)) / run.name
            if not (out / "done").exists():
                print(f"running {run.name}", file=sys.stderr)
                record(run, out)
            rows.append(score(run, out))
    return 0 if rows and summarise(pd.DataFrame(rows)) else 1


if __name__ == "__main__":
    sys.exit(main())
