"""python -m benchmarks.accuracy [--only TEXT]... [--runs DIR] [--no-peer]

With --runs, cases that the folder already holds are scored again without being run.
"""

import argparse
import importlib.util
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from stallscope.analysis.data.trial import load_run
from stallscope.analysis.report.build import build_report

from .cases import CASES, LARGE_FAULT, Case
from .impose import Healthy, own_clock_ms, run_case, traceml_verdict, unavailable

HEALTHY_GAIN = 0.10
SMALLEST_PROMISED = 0.1  # of a step


def folder_of(name: str, runs: Path) -> Path:
    return runs / re.sub(r"\W+", "-", name).strip("-")


def baseline_of(case: Case, runs: Path) -> Path:
    """A large fault has its own, since its cost is measured against it. Small faults of one job share theirs."""
    shared = f"baseline {case.workload} {case.ranks} {case.options}"
    return folder_of(shared if case.small else case.name, runs) / "base"


def measure_healthy(case: Case, runs: Path) -> Healthy:
    base = baseline_of(case, runs)
    if not (base / "done").exists():
        shutil.rmtree(base, ignore_errors=True)
        run_case(case.without_fault("--steps", "20"), base)
        (base / "done").touch()
    transfer_ms = build_report(base)["configs"][0]["budget_ms"]["network"]
    return Healthy(own_clock_ms(base), transfer_ms, load_run(base).trials[0].models[0]["gradient_bytes"])


def record(case: Case, runs: Path) -> None:
    """A fault's run follows its baseline. A control is followed by its two checks."""
    folder = folder_of(case.name, runs)
    shutil.rmtree(folder, ignore_errors=True)
    run_case(case, folder / "run", None if case.healthy else measure_healthy(case, runs))
    if case.healthy:
        run_case(case.without_fault("--steps", "20", "--loading", "none"), folder / "unloaded")
        run_case(case.without_fault("--steps", "20", "--no-sync"), folder / "unsynced")
    (folder / "done").touch()


def score(case: Case, runs: Path) -> dict[str, Any]:
    folder = folder_of(case.name, runs)
    config = build_report(folder / "run")["configs"][0]
    verdict, findings, step_ms = config["verdict"], config["findings"], own_clock_ms(folder / "run")
    first, truth = findings[0] if findings else dict.fromkeys(("kind", "cause", "rank")), (case.cause, case.rank)
    second_found = case.second_cause in (None, *(finding["cause"] for finding in findings))
    told_to_group = any("by length" in finding["next_step"] for finding in findings)
    row = {
        "case": case.name,
        "workload": case.workload,
        "ranks": case.ranks,
        "size": case.size,
        "truth": case.cause,
        "verdict": verdict["cause"] or "cannot tell",
        "verdict right": (verdict["cause"], verdict["rank"]) == truth and second_found,
        "first finding": first["kind"],
        "rank": "" if first["rank"] is None else first["rank"],
        "finding right": (first["cause"], first["rank"]) == truth and told_to_group == case.uneven_lengths,
        "step ms": step_ms,
        "unexplained %": 100 * config["budget_ms"]["unexplained"] / config["step_ms"],
    }
    if case.healthy:
        row["gain %"] = max(100 * (1 - own_clock_ms(folder / name) / step_ms) for name in ("unloaded", "unsynced"))
    elif not (
        case.small or case.second_cause or case.uneven_lengths
    ):  # a machine drifts by more than a small fault costs
        base = baseline_of(case, runs)
        charged = config["budget_ms"][case.cause] - build_report(base)["configs"][0]["budget_ms"][case.cause]
        row["charged %"] = 100 * charged / (step_ms - own_clock_ms(base))
    if (folder / "peer").exists():
        row["TraceML"] = (folder / "peer").read_text()
    return row


def summarise(table: pd.DataFrame) -> bool:
    print(table.drop(columns=["size", "ranks"]).to_string(index=False, na_rep="", float_format="%.1f"), end="\n\n")
    table = table.reindex(columns=table.columns.union(["gain %", "charged %"]))
    faulty, controls = table[table["truth"] != "compute"], table[table["truth"] == "compute"]
    print(faulty.groupby(["size", "ranks"])["finding right"].agg(right="sum", cases="size").to_string(), end="\n\n")
    large = faulty[faulty["size"] == LARGE_FAULT]
    small = faulty[faulty["size"].between(SMALLEST_PROMISED, LARGE_FAULT, inclusive="left")]
    checked = f"{(controls['gain %'] < 100 * HEALTHY_GAIN).sum()} gain under 10% without loading or communication"
    targets = {
        "large faults whose verdict is right": (large["verdict right"], 0.95),
        "large faults whose first finding is right": (large["finding right"], 0.9),
        "faults of 10% and 20% whose first finding is right": (small["finding right"], 0.9),
        f"controls called healthy ({checked})": (controls["verdict right"], 1),
        "85% to 115% of the slowdown charged to the cause": (table["charged %"].dropna().between(85, 115), 1),
        "under 3% of the step unexplained": (table["unexplained %"].abs() < 3, 1),
    }
    met = {text: right.mean() >= least for text, (right, least) in targets.items() if len(right)}
    for text, each in met.items():
        right, least = targets[text]
        print("met   " if each else "MISSED", f"{text}: {right.sum()} of {len(right)} (target {least:.0%})")
    return all(met.values())


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--only", action="append", default=[], help="cases whose name holds this text")
    parser.add_argument("--runs", "--keep", type=Path)
    parser.add_argument("--no-peer", action="store_true", help="leave TraceML out, although it is installed")
    options = parser.parse_args()
    peer = not options.no_peer and importlib.util.find_spec("traceml_ai") is not None
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        runs = options.runs or Path(scratch)
        for case in CASES:
            if options.only and not any(text in case.name for text in options.only):
                continue
            folder = folder_of(case.name, runs)
            if not (folder / "done").exists():
                if reason := unavailable(case):
                    print(f"skipped {case.name}: {reason}", file=sys.stderr)
                    continue
                print(f"running {case.name}", file=sys.stderr)
                record(case, runs)
            if peer and not case.small and not (folder / "peer").exists():
                (folder / "peer").write_text(traceml_verdict(case, folder / "traceml", measure_healthy(case, runs)))
            rows.append(score(case, runs))
    return 0 if rows and summarise(pd.DataFrame(rows)) else 1


if __name__ == "__main__":
    sys.exit(main())
