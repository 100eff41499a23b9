"""Traces each job once, then runs the first setting that its report advises, in turn with the baseline.

Trials that the folder of --runs already holds are not run again. See docs/benchmarks.md.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from stallscope.analysis.data.trial import load_run
from stallscope.analysis.report.build import report_on
from stallscope.analysis.wording import assignments
from stallscope.orchestrator.run.driver import Driver
from stallscope.orchestrator.sweep.plan import make_plan
from stallscope.schema import Settings
from stallscope.schema.report import Report

from .jobs import JOBS, Job

SCRIPT = Path(__file__).with_name("job.py")
FEWEST_JOBS, MOST_ERROR = 20, 5.0  # percent of the step
_STEPS_PER_WORKER = 8  # batches that are queued in warm-up flatter a shorter trial


def slug(text: str) -> str:
    return re.sub(r"\W+", "-", text)


def measured(driver: Driver | None, job: Job, changes: list[Settings], repeats: int, out: Path) -> Report | None:
    """The report on these configs, whose trials take turns. Without a driver, only a finished run is read."""
    configs = [{"ranks_per_node": job.ranks, **job.settings, **change} for change in changes]
    steps = max(job.steps, *(_STEPS_PER_WORKER * int(each.get("loader.num_workers") or 0) for each in configs))
    plan = make_plan(SCRIPT, configs, args=job.args.split(), steps=steps, repeats=repeats, workdir=SCRIPT.parent)
    if len(list(out.glob("trials/*"))) < len(plan.trials):
        if driver is None:
            return None
        if failed := driver.run(plan, out, extend=out.exists()).failed:
            sys.exit(f"{job.name}: {', '.join(failed)} failed. See: stallscope report {out}")
    return report_on(load_run(out))


def score(driver: Driver | None, job: Job, folder: Path, repeats: int) -> dict[str, Any]:
    if (source := measured(driver, job, [{}], 1, folder / "source")) is None:
        return {"job": job.name}
    config = source.configs[0]
    row = {"job": job.name, "step ms": config.step_ms, "advised": "nothing"}
    if (advice := next((each for each in config.advice if each.settings), None)) is None:
        return row
    row |= {"advised": assignments(advice.settings).replace("loader.", "")}
    if advice.gain:
        row |= {"basis": advice.gain.basis, "stated %": 100 * advice.gain.share}
    check = repeats and measured(driver, job, [{}, advice.settings], repeats, folder / slug(row["advised"]))
    if not check or not (found := check.configs[1].difference) or not found.slowdown_interval:
        return row
    low, high = found.slowdown_interval
    return row | {
        "measured %": -100 * found.slowdown,
        "± %": 50 * (high - low),
        "error %": row.get("stated %", 0) + 100 * found.slowdown,
        "slower": low > 0,
    }


def summarise(table: pd.DataFrame) -> bool:
    print(table.to_string(index=False, na_rep="", float_format="%.1f"), end="\n\n")
    run = table.reindex(columns=["error %", "slower"]).dropna()
    error = run["error %"].abs().median()
    targets = {
        f"advice was run for {len(run)} of {len(table)} jobs (target {FEWEST_JOBS})": len(run) >= FEWEST_JOBS,
        f"{int(run['slower'].sum())} were slower beyond noise (target 0)": not run["slower"].any(),
        f"the stated gain's median error is {error:.1f}% of the step (target {MOST_ERROR:g}%)": error <= MOST_ERROR,
    }
    for text, met in targets.items():
        print("met   " if met else "MISSED", text)
    return all(targets.values())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.advice", description=__doc__)
    parser.add_argument("--only", action="append", default=[], metavar="TEXT", help="jobs whose name holds this text")
    parser.add_argument("--runs", type=Path, metavar="DIR", help="keep the runs here")
    parser.add_argument("--repeats", type=int, default=3, help="of each side; 0 only traces. Default: %(default)s")
    parser.add_argument("--rescore", action="store_true", help="run nothing")
    options = parser.parse_args()
    chosen = [job for job in JOBS if not options.only or any(text in job.name for text in options.only)]
    if not chosen or options.repeats == 1:
        parser.error(f"give at least 2 repeats, and jobs from: {'; '.join(job.name for job in JOBS)}")
    with tempfile.TemporaryDirectory() as scratch, Driver() as driver:
        folder = (options.runs or Path(scratch)).resolve()
        rows = [
            score(None if options.rescore else driver, job, folder / slug(job.name), options.repeats) for job in chosen
        ]
    return 0 if summarise(pd.DataFrame(rows)) else 1


if __name__ == "__main__":
    sys.exit(main())
