"""python -m benchmarks.accuracy [--only TEXT]... [--keep DIR] [--no-peer]

With --keep, cases that the folder already holds are scored again without being run.
"""

import argparse
import importlib.util
import re
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from stallscope.analysis.report.build import build_report
from stallscope.analysis.report.compare import compare_runs

from .cases import CASES, Case
from .impose import own_clock_ms, run_case, traceml_verdict, unavailable

HEALTHY_GAIN = 0.10


def record(case: Case, folder: Path) -> None:
    """A fault's run stands between two runs of its baseline. A control alternates with its two checks."""
    plain = Case(case.name, case.workload, "compute", options=case.options)
    if case.healthy:
        unloaded = replace(plain, options=(*case.options, "--loading", "none"))
        unsynced = replace(plain, options=(*case.options, "--no-sync"))
        order = [(case, "run"), (unloaded, "unloaded"), (unsynced, "unsynced")] * 2
    else:
        short = replace(plain, options=(*case.options, "--steps", "25"))
        order = [(case, "run")] if case.second_cause else [(short, "base"), (case, "run"), (short, "base")]
    for each, name in order:
        run_case(each, folder / name)
    (folder / "done").touch()


def score(case: Case, folder: Path) -> dict[str, Any]:
    config = build_report(folder / "run")["configs"][0]
    verdict, step_ms = config["verdict"], own_clock_ms(folder / "run")
    right = (verdict["cause"], verdict["rank"]) == (case.cause, case.rank)
    row = {
        "case": case.name,
        "workload": case.workload,
        "truth": case.cause,
        "verdict": verdict["cause"] or "cannot tell",
        "rank": "" if verdict["rank"] is None else verdict["rank"],
        "right": right and case.second_cause in (None, *(finding["cause"] for finding in config["findings"])),
        "step ms": step_ms,
        "unexplained %": 100 * config["budget_ms"]["unexplained"] / config["step_ms"],
    }
    if case.healthy:
        row["gain %"] = max(100 * (1 - own_clock_ms(folder / name) / step_ms) for name in ("unloaded", "unsynced"))
    elif not case.second_cause:
        charged = compare_runs(folder / "base", folder / "run").delta_ms[case.cause]
        row["charged %"] = 100 * charged / (step_ms - own_clock_ms(folder / "base"))
    if (folder / "peer").exists():
        row["TraceML"] = (folder / "peer").read_text()
    return row


def summarise(table: pd.DataFrame) -> bool:
    print(table.to_string(index=False, na_rep="", float_format="%.1f"), end="\n\n")
    print(pd.crosstab(table["truth"], table["verdict"]).to_string(), end="\n\n")
    table = table.reindex(columns=table.columns.union(["gain %", "charged %"]))
    faulty, controls = table[table["truth"] != "compute"], table[table["truth"] == "compute"]
    healthy, charged = controls[controls["gain %"] < 100 * HEALTHY_GAIN], table["charged %"].dropna()
    checked = f"{len(healthy)} of them gain under 10% without loading and without communication"
    within, worst = charged.between(85, 115), table["unexplained %"].abs().max()
    targets = {
        f"cause and rank right: {faulty['right'].sum()} of {len(faulty)} (target 95%)": not faulty["right"].mean()
        < 0.95,
        f"controls called healthy: {controls['right'].sum()} of {len(controls)} ({checked})": controls["right"].all(),
        f"85% to 115% of the slowdown charged to the cause: {within.sum()} of {len(charged)}": within.all(),
        f"largest unexplained share: {worst:.1f}% (target 3%)": worst < 3,
    }
    for text, met in targets.items():
        print("met   " if met else "MISSED", text)
    return all(targets.values())


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--only", action="append", default=[], help="cases whose name holds this text")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--no-peer", action="store_true", help="leave TraceML out, although it is installed")
    options = parser.parse_args()
    peer = not options.no_peer and importlib.util.find_spec("traceml_ai") is not None
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for case in CASES:
            if options.only and not any(text in case.name for text in options.only):
                continue
            folder = (options.keep or Path(scratch)) / re.sub(r"\W+", "-", case.name)
            if not (folder / "done").exists():
                if reason := unavailable(case):
                    print(f"skipped {case.name}: {reason}", file=sys.stderr)
                    continue
                print(f"running {case.name}", file=sys.stderr)
                shutil.rmtree(folder, ignore_errors=True)
                record(case, folder)
            if peer and not (folder / "peer").exists():
                (folder / "peer").write_text(traceml_verdict(case, folder / "traceml"))
            rows.append(score(case, folder))
    return 0 if rows and summarise(pd.DataFrame(rows)) else 1


if __name__ == "__main__":
    sys.exit(main())
