"""Do hangs get the right rank and line in time, and do slow jobs raise no alarm? Exits with 1 if not."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.hosts import Network
from stallscope.hangs.deadline import SHORTEST_S
from stallscope.store.hangs import HangFiles, read_hangs
from stallscope.store.layout import RunFolder

from . import scale
from .cases import HANGS, JOB, SLOW, Case

WITHIN_S = 20
LEAST_HANGS = 16
_AT_ONCE = 17


def score(case: Case, folder: Path) -> tuple[list[str], float | None, str]:
    """What is wrong, the seconds from the fault to the alarm, and the sentence."""
    trial = RunFolder(folder / "run").trial("c00-r0")
    hangs = read_hangs(trial)
    output = "".join(path.read_text() for path in folder.glob("launch/trials/*/logs/*"))
    alarms = output.count("made no progress") + output.count("A collective timed out")
    codes = {path.read_text() for path in folder.glob("code-*")}
    if case.kind is None:
        wrong = ["an alarm"] * bool(hangs or alarms) + [f"exit codes {codes}"] * (codes != {"0"})
        return wrong, None, hangs[0].summary if hangs else ""
    if not hangs:
        return ["no alarm"], None, ""
    hang, recovers = hangs[0], case.fault == "pause"
    took_s = HangFiles(trial).snapshots(0).stat().st_mtime - float((folder / "began").read_text())
    place = hang.where and (Path(hang.where.file).name, hang.where.line)
    checks = {
        f"kind {hang.kind}": hang.kind == case.kind,
        f"ranks {hang.ranks}": hang.ranks == [case.rank],
        f"waiting {hang.waiting}": hang.waiting == [rank for rank in range(case.ranks) if rank != case.rank],
        f"line {place}": place == (case.line and (JOB.name, case.line)),
        "the sentence": case.says in hang.summary,
        f"{alarms} alarms": alarms == 1,
        "late": took_s <= WITHIN_S,
        f"recovered is {hang.recovered}": hang.recovered == recovers,
        f"exit codes {codes}": codes == {"0"} if recovers else "124" in codes and "0" not in codes,
    }
    return [name for name, right in checks.items() if not right], took_s, hang.summary


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", metavar="TEXT", help="only cases with this in their name")
    parser.add_argument("--runs", type=Path, metavar="DIR", help="keep the runs here, and reuse those that are there")
    options = parser.parse_args()
    cases = [case for case in HANGS + SLOW if any(text in case.name for text in options.only or [""])]
    if any(case.cut for case in cases) and (why := Network.unavailable()):
        print(f"Cases with several hosts are left out: {why}.")
        cases = [case for case in cases if not case.cut]
    with tempfile.TemporaryDirectory() as scratch:
        runs = (options.runs or Path(scratch)).absolute()
        new = [case for case in cases if not (runs / case.name).exists()]
        for first in range(0, len(new), _AT_ONCE):
            from .record import record  # it imports torch

            record(new[first : first + _AT_ONCE], runs)
        scores = [score(case, runs / case.name) for case in cases]
        named, decided_s = scale.decide(Path(scratch, "scale"))
    print(f"{scale.RANKS} made-up ranks: {named} named, of which {scale.GUILTY} is guilty, in {decided_s:.1f} s.")
    for case, (wrong, took_s, sentence) in zip(cases, scores, strict=True):
        took = "" if took_s is None else f"{took_s:.1f} s"
        print(f"{case.name:24} {took:>7}  {'WRONG: ' + ', '.join(wrong) if wrong else 'right'}. {sentence}")
    right = [case for case, (wrong, _, _) in zip(cases, scores, strict=True) if not wrong]
    found, hangs = sum(case in HANGS for case in right), sum(case in HANGS for case in cases)
    print(f"{found} of {hangs} hangs are right. {len(right) - found} of {len(cases) - hangs} slow jobs raise no alarm.")
    at_scale = named == [scale.GUILTY] and decided_s <= WITHIN_S - SHORTEST_S
    return int(not at_scale or len(right) < len(cases) or (not options.only and found < LEAST_HANGS))


if __name__ == "__main__":
    sys.exit(main())
