"""python -m benchmarks.episodes [--only TEXT]... [--runs DIR]

With --runs, the jobs that the folder already holds are scored again without being run. `--only scale` is the synthetic
job of 1,024 ranks.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from . import scale
from .cases import COMPUTING, FAULTS, HEALTHY, Case
from .replay import Replay

WITHIN_S, WITHIN_STEPS, FOUND_SHARE = 30, 10, 0.95
HEALTHY_MINUTES, MOST_FALSE_ALERTS = 30, 1
MOST_OF_A_CORE = 0.5
_GROUPS = (FAULTS[: len(FAULTS) // 2], FAULTS[len(FAULTS) // 2 :], HEALTHY, [COMPUTING])  # each runs side by side


def score(case: Case, run: Path) -> dict[str, Any]:
    """A fault is judged by the first alert after its start. All other alerts are false."""
    with tempfile.TemporaryDirectory() as scratch:
        replay = Replay(run, Path(scratch))
        alerts = [
            (now_s, alert.episode)
            for now_s, update, _ in replay.followed()
            for alert in update.alerts
            if alert.episode and alert.kind == "episode"
        ]
    row = {"case": case.name, "minutes": replay.lasts_s / 60, "fault": bool(case.fault)}
    row |= {"right": False} if case.fault else {}
    start_s = replay.start_s(case.start) if case.fault else float("inf")
    if first := next((each for each in alerts if each[0] > start_s), None):
        alerts.remove(first)
        (now_s, found), row["cause"], row["rank"] = first, first[1].cause, first[1].rank
        row |= {"after s": now_s - start_s, "steps off": found.first_step - case.start}
        row["line"] = found.where and found.where.line
        in_time = row["after s"] <= WITHIN_S and abs(row["steps off"]) <= WITHIN_STEPS
        row["right"] = in_time and (found.cause, found.rank) == (case.cause, case.rank)
    for now_s, found in alerts:
        print(f"{case.name}, at {now_s:.0f} s: {found.summary}", file=sys.stderr)
    return row | {"other alerts": len(alerts)}


def targets(rows: Sequence[dict[str, Any]]) -> Iterator[tuple[str, bool]]:
    table = pd.DataFrame(rows)
    print(table.drop(columns="fault").to_string(index=False, na_rep="", float_format="%.1f"), end="\n\n")
    if len(faulty := table[table["fault"]]):
        text = f"found in time with start, cause and rank: {faulty['right'].sum()} of {len(faulty)} (target 95%)"
        yield text, faulty["right"].astype(bool).mean() >= FOUND_SHARE
    if len(healthy := table[~table["fault"]]):
        count = healthy["other alerts"].sum()
        text = f"alerts in {healthy['minutes'].sum():.0f} minutes of healthy jobs: {count}"
        yield f"{text} (target {MOST_FALSE_ALERTS} in {HEALTHY_MINUTES})", count <= MOST_FALSE_ALERTS


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--only", action="append", default=[], help="cases whose name holds this text")
    parser.add_argument("--runs", type=Path)
    options = parser.parse_args()

    def chosen(name: str) -> bool:
        return not options.only or any(text in name for text in options.only)

    groups = [[case for case in group if chosen(case.name)] for group in _GROUPS]
    with tempfile.TemporaryDirectory() as scratch:
        runs = options.runs or Path(scratch, "runs")
        for group in groups:
            if missing := [case for case in group if not (runs / case.name).exists()]:
                from .record import record  # which imports torch

                print(f"running {len(missing)} jobs", file=sys.stderr)
                record(missing, runs)
        rows = [score(case, runs / case.name) for group in groups for case in group]
        found = list(targets(rows)) if rows else []
        if chosen("scale"):
            share = scale.share_of_a_core(Path(scratch))
            text = f"following {scale.RANKS} ranks with {scale.STEP_MS} ms steps: {share:.0%} of a core (target 50%)"
            found.append((text, share < MOST_OF_A_CORE))
    for text, met in found:
        print("met   " if met else "MISSED", text)
    return 0 if found and all(met for _, met in found) else 1


if __name__ == "__main__":
    sys.exit(main())
