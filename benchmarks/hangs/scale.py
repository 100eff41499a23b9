"""The deciding supervisor's work for a hang of 1,024 ranks, on made-up snapshots in a real run folder."""

import time
from pathlib import Path

from stallscope.hangs.diagnosis import hang_if_overdue
from stallscope.hangs.stacks import frames_of, thread_of
from stallscope.schema.hangs import Collectives, Group, Operation, Snapshot, Worker
from stallscope.store.hangs import HangFiles, write_hang, write_snapshots
from stallscope.store.layout import TrialFolder
from stallscope.tracer.hangs.roll import Roll

RANKS, GUILTY, _NODE, _WORKERS, _FRAMES = 1024, 701, 8, 8, 25


def _snapshot(rank: int) -> Snapshot:
    """The guilty rank's node waits for it in its own group, and all others wait for that node in theirs."""
    first, guilty = rank - rank % _NODE, rank == GUILTY
    members = {"0": range(RANKS), f"node {first}": range(first, first + _NODE)}
    members[f"replicas {rank % _NODE}"] = range(rank % _NODE, RANKS, _NODE)
    groups = {name: Group(ranks=list(ranks), launched=50, completed=50) for name, ranks in members.items()}
    held_in = list(groups)[1 if first == GUILTY - GUILTY % _NODE else 2]
    groups[held_in].launched = 50 + (not guilty)
    pending = [] if guilty else [Operation(group=held_in, kind="all_reduce", number=51)]
    stack = frames_of((f"/job/{held_in[:4]}.py", line + guilty, f"function_{line}", None) for line in range(_FRAMES))
    threads = [thread_of("MainThread", stack)]
    return Snapshot(
        rank=rank,
        host=f"node-{first}",
        state="blocked" if guilty else "waiting",
        quiet_s=11,
        stalled=True,
        overdue=True,
        threads=threads,
        workers=[Worker(number=each, pid=each, state="blocked", threads=threads) for each in range(_WORKERS)],
        collectives=Collectives(groups=groups, pending=pending),
    )


def decide(folder: Path) -> tuple[list[int], float]:
    """The ranks that are named, and the seconds from reading the snapshots to having stored the hang."""
    files = HangFiles(TrialFolder(folder))
    for rank in range(1, RANKS):
        Roll(files).publish(_snapshot(rank), 0)
    began = time.perf_counter()
    snapshots = Roll(files).gather({0: _snapshot(0)}, RANKS, 0) or {}
    if hang := hang_if_overdue(snapshots, RANKS):
        write_hang(files.trial, 0, hang)
        write_snapshots(files.trial, 0, snapshots.values())
    return hang.ranks if hang else [], time.perf_counter() - began
