"""Two DDP ranks under `trace`, with new loader workers in every epoch, until SIGKILL ends all of their processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import psutil

from stallscope.store.layout import RunFolder
from stallscope.store.parquet import read_tables
from stallscope.store.streaming import seal

from .. import loader_job
from . import Figure

RANKS = 2
_STARTUP_S = 120


def measure(seconds: float, folder: Path) -> Iterator[Figure]:
    loader_job.prepare()
    trial, spools = RunFolder(folder / "run").trial("c00-r0"), folder / "spools"
    spools.mkdir(parents=True)
    ranks = _start(folder / "run", spools)
    try:
        give_up = time.monotonic() + _STARTUP_S
        while len(trial.table_files("stacks")) < RANKS:
            if time.monotonic() > give_up or any(rank.poll() is not None for rank in ranks):
                raise SystemExit("the job did not start")
            time.sleep(0.5)
        readings, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            readings.append(_reading(psutil.Process(ranks[0].pid), folder / "run", spools))
            time.sleep(0.25)
    finally:
        killed_at_ns = time.time_ns()
        for rank in ranks:
            os.killpg(rank.pid, signal.SIGKILL)
            rank.wait()
    frame = pd.DataFrame(readings)
    third = len(frame) // 3
    grown = frame[-third:].max() - frame[third:-third].max()
    yield Figure("supervisor: memory", frame["rss"].iloc[-1] / 1e6, "MB")
    yield Figure("supervisor: growth of memory in the last third", grown["rss"] / 1e6, "MB", most=2)
    yield Figure("supervisor: growth of open files", frame["open"][-third:].min() - frame["open"].min(), "", most=0)
    yield Figure("supervisor: share of a core", 100 * (frame["cpu"].iloc[-1] - frame["cpu"][0]) / seconds, "%")
    yield Figure("spools: peak", frame["spool"].max() / 1e6, "MB")
    yield Figure("spools: growth in the last third", grown["spool"] / 1e6, "MB", most=0.5)
    yield Figure("run folder: new files", frame["files"].iloc[-1] - frame["files"][third], "", most=0)

    steps = read_tables(trial.table_files("steps"), "steps")[0].to_pandas()
    ends = (steps["start_ns"] + steps["step_ns"]).groupby(steps["rank"]).max()
    yield Figure("job: steps of each rank", len(steps) / RANKS, "")
    yield Figure("job: median step", steps["step_ns"].median() / 1e6, "ms")
    yield Figure("SIGKILL: steps lost", (killed_at_ns - ends.min()) / 1e9, "s", most=15)
    yield Figure("run folder: logs, per rank and step", _bytes(folder / "run") / len(steps), "B", most=300)
    seal(sorted(trial.live.iterdir()))
    yield Figure("run folder: Parquet, per rank and step", _bytes(folder / "run") / len(steps), "B", most=300)


def _start(out: Path, spools: Path) -> list[subprocess.Popen[bytes]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS), "TMPDIR": str(spools)}
    job = [loader_job.__file__, "--workers=1", "--width=4", "--latency-ms=2"]
    command = [sys.executable, "-m", "stallscope", "trace", "--out", str(out), *job]
    places = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(RANKS))
    return [subprocess.Popen(command, env=env | place, start_new_session=True) for place in places]


def _reading(supervisor: psutil.Process, out: Path, spools: Path) -> dict[str, float]:
    rows = (path for path in spools.glob("stallscope-*/*") if path.suffix in (".trace", ".jsonl"))
    return {
        "rss": supervisor.memory_info().rss,
        "open": supervisor.num_fds(),
        "cpu": sum(supervisor.cpu_times()[:2]),
        "spool": sum(512 * path.stat().st_blocks for path in rows),
        "files": sum(path.is_file() for path in out.rglob("[!.]*")),
    }


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
