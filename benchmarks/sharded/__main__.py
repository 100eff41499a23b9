"""python -m benchmarks.sharded [--only TEXT]... [--runs DIR] [--seconds N]

With --runs, cases that the folder already holds are scored again without being run. With --seconds, no case is started
after that long, so that the runs can be recorded in slices.
"""

import argparse
import math
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.hosts import Network
from benchmarks.launch import run_job, untraced
from stallscope.analysis.predict import predict_run
from stallscope.analysis.report.build import build_report
from stallscope.store.layout import RunFolder

from . import job as script  # imported here once, with torch's parallel styles, and not in each rank
from .cases import CASES, Case, healthy

BLAMING = {"slow_rank", "uneven_work", "unbalanced_stages"}


def folder_of(runs: Path, case: Case) -> Path:
    return runs / re.sub(r"\W+", "-", case.name)


def record(case: Case, folder: Path) -> None:
    """A healthy job also runs briefly without the tracer, for its losses."""
    job = case.job
    words = [job.style, job.mesh, "--wait-ms", str(job.wait_ms), *job.options, *case.words]
    shutil.rmtree(folder, ignore_errors=True)
    with Network(2, job.slow_mbit * 1e6 if case.link else None) as network:
        where: dict[str, Any] = {"ranks": job.ranks, "steps": None, "warmup": script.WARMUP, "network": network}
        codes = run_job(script.__file__, words, folder / "run", timeout_s=30, **where)
        if case == healthy(job):
            words += ["--wait-ms", "0", "--steps", "3"]
            codes += run_job(script.__file__, words, folder / "untraced", timeout_s=30, program=untraced, **where)
    if any(codes):
        print(f"{case.name} failed: see the logs in {folder}", file=sys.stderr)
    else:
        (folder / "done").touch()


def printed(run: Path, rank: int, word: str) -> list[str]:
    log = RunFolder(run).trials()[0].log(rank).read_text()
    return next(line.split()[1:] for line in log.splitlines() if line.startswith(word))


def score(case: Case, runs: Path) -> dict[str, Any]:
    run, base = (folder_of(runs, each) / "run" for each in (case, healthy(case.job)))
    found, step_ms = build_report(run)["trials"][0], float(printed(run, 0, "step_ms")[0])
    verdict, findings = found["verdict"], {finding["kind"] for finding in found["findings"]}
    named = verdict["rank"] in (case.stage_ranks or (case.rank,)) and verdict["stage"] == case.stage
    row = {
        "case": case.name,
        "truth": case.cause,
        "verdict": verdict["cause"] or "cannot tell",
        "rank": "" if verdict["rank"] is None else verdict["rank"],
        "right": verdict["cause"] == case.cause and named,
        "finding": case.finding in findings if case.finding else None,
        "step ms": step_ms,
        "unexplained %": 100 * found["budget_ms"]["unexplained"] / found["step_ms"],
    }
    if run == base:
        losses = [printed(each, case.job.ranks - 1, "losses") for each in (run, run.with_name("untraced"))]
        same = bool(losses[1]) and losses[0][: len(losses[1])] == losses[1]
        return row | {"right": row["right"] and not findings & BLAMING, "same losses": same}
    base_ms, before = float(printed(base, 0, "step_ms")[0]), build_report(base)["trials"][0]["budget_ms"]
    row["charged %"] = 100 * (found["budget_ms"][case.cause] - before[case.cause]) / (step_ms - base_ms)
    if case.link and (predicted := predict_run(base, {"network.bandwidth": f"{case.job.slow_mbit}Mbit"}).step_ms):
        row["predicted %"] = 100 * (predicted / step_ms - 1)
    return row


def summarise(table: pd.DataFrame, cases: int) -> bool:
    print(table.to_string(index=False, na_rep="", float_format="%.1f"), end="\n\n")
    table = table.reindex(columns=table.columns.union(["charged %", "same losses"]))
    faulty, controls = table[table["truth"] != "compute"], table[table["truth"] == "compute"]
    checks = {
        "cause and rank right (target 95%)": (faulty["right"], 0.95),
        "85% to 115% of the slowdown charged to the cause": (faulty["charged %"].between(85, 115), 1),
        "the expected finding made (target 95%)": (faulty["finding"].dropna().astype(bool), 0.95),
        "healthy jobs not blamed": (controls["right"], 1),
        "losses bit-identical without the tracer": (controls["same losses"].astype(bool), 1),
        "cases run": (pd.Series(range(cases)) < len(table), 1),
    }
    for text, (met, target) in checks.items():
        print("MISSED" if met.mean() < target else "met   ", f"{text}: {met.sum()} of {len(met)}")
    return not any(met.mean() < target for met, target in checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--only", action="append", default=[], help="cases whose name holds this text")
    parser.add_argument("--runs", type=Path)
    parser.add_argument("--seconds", type=float, default=math.inf)
    options, began = parser.parse_args(), time.monotonic()
    chosen = [case for case in CASES if any(text in case.name for text in options.only or [""])]
    if not chosen:
        parser.error(f"no case has {' or '.join(options.only)} in its name")
    with tempfile.TemporaryDirectory() as scratch:
        runs = options.runs or Path(scratch)

        def is_done(case: Case) -> bool:
            return (folder_of(runs, case) / "done").exists()

        for case in dict.fromkeys(each for one in chosen for each in (healthy(one.job), one)):
            if not is_done(case) and time.monotonic() - began < options.seconds:
                if reason := Network.unavailable():
                    sys.exit(f"cannot run {case.name}: {reason}")
                print(f"running {case.name}", file=sys.stderr)
                record(case, folder_of(runs, case))
        rows = [score(case, runs) for case in chosen if is_done(case) and is_done(healthy(case.job))]
    return 0 if rows and summarise(pd.DataFrame(rows), len(chosen)) else 1


if __name__ == "__main__":
    sys.exit(main())
