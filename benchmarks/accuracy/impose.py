"""Runs the job with a case's faults imposed from outside. Each rank is a host, in namespaces of its own."""

import itertools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.faults import BusyNeighbours, Cgroup, CpuQuota, SlowDisk, drop_cache
from benchmarks.hosts import Network
from benchmarks.launch import run_job
from stallscope.store.layout import RunFolder
from stallscope.workloads import digits, resnet34, storage, transformer

from .cases import ALL, MOVING, Case

JOB = Path(__file__).with_name("job.py")
RANKS = 2
_TURN_S = 0.4
_DISK_LIMITS = {"digits": {"read_iops": 70}, "resnet34": {"read_iops": 100}, "transformer": {"read_iops": 30}}
_GENERATORS: dict[str, Callable[[Path], None]] = {
    "digits": digits.generate,
    "resnet34": lambda folder: resnet34.generate(folder, 1360, 64),
    "transformer": lambda folder: transformer.generate(folder, 2**22),  # too large for read-ahead to cache at once
}


def data_for(workload: str) -> Path:
    root = storage.cache_folder("accuracy")
    storage.generate_once(root / workload, _GENERATORS[workload])
    return root


def unavailable(case: Case) -> str | None:
    if case.disk or case.slow_writes:
        return Network.unavailable() or SlowDisk.unavailable(data_for(case.workload))
    return Network.unavailable() or (CpuQuota.unavailable() if case.quota_cores else None)


@dataclass
class Stage:
    network: Network
    groups: list[list[Cgroup]] = field(default_factory=lambda: [[] for _ in range(RANKS)])
    cores: list[int] | None = None  # by rank

    def enter(self, rank: int) -> None:
        for group in self.groups[rank]:
            group.enter()
        if self.cores:
            os.sched_setaffinity(0, {self.cores[rank]})

    def prefix(self, rank: int) -> list[str]:
        pinning = ["taskset", "-c", str(self.cores[rank])] if self.cores else []
        return [
            *(word for group in self.groups[rank] for word in group.prefix),
            *pinning,
            *self.network.hosts[rank].prefix,
        ]


@contextmanager
def staged(case: Case) -> Iterator[Stage]:
    data = data_for(case.workload) / case.workload
    drop_cache(data) if case.disk or case.cold else _read_all(data)
    cores = sorted(os.sched_getaffinity(0))[:RANKS]
    with ExitStack() as stack:
        stage = Stage(stack.enter_context(Network(RANKS, case.link_bits_per_s)))
        if case.disk or case.slow_writes:
            disks = [stack.enter_context(SlowDisk(data)) for _ in range(RANKS)]
            limits = {"write_bps": 1e6} if case.slow_writes else _DISK_LIMITS[case.workload]

            def throttle(victims: Sequence[int]) -> None:
                for rank, disk in enumerate(disks):
                    disk.set_limits(**(limits if rank in victims else {}))

            stack.enter_context(_afflicting(case.disk or ALL, throttle))
            stage.groups = [[disk] for disk in disks]
        if case.quota_cores:
            quota = stack.enter_context(CpuQuota(case.quota_cores))
            stage.groups = [[*groups, quota] for groups in stage.groups]
        if case.neighbours:
            busy = stack.enter_context(BusyNeighbours(cores if case.neighbours == ALL else cores[:1], per_core=2))
            stack.enter_context(
                _afflicting(case.neighbours, lambda victims: busy.move_to(cores[rank] for rank in victims))
            )
            stage.cores = cores
        if case.one_core:
            stage.cores = cores[:1] * RANKS
        yield stage


def _read_all(data: Path) -> None:
    for path in data.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass


@contextmanager
def _afflicting(who: str, afflict: Callable[[Sequence[int]], None]) -> Iterator[None]:
    afflict(range(RANKS) if who == ALL else [0 if who == MOVING else int(who)])
    over = threading.Event()

    def take_turns() -> None:
        turns = itertools.count(1)
        while who == MOVING and not over.wait(_TURN_S):
            afflict([next(turns) % RANKS])

    mover = threading.Thread(target=take_turns)
    mover.start()
    try:
        yield
    finally:
        over.set()
        mover.join()


def _arguments(case: Case) -> list[str]:
    return [case.workload, str(data_for(case.workload)), *case.habits, *case.options]


def run_case(case: Case, out: Path) -> None:
    with staged(case) as stage:
        codes = run_job(JOB, _arguments(case), out, steps=None, network=stage.network, enter=stage.enter)
    if any(codes):
        raise RuntimeError(f"{case.name} failed: see the logs in {out}")


def own_clock_ms(run: Path) -> float:
    """The mean step as the script printed it, over the run's trials."""
    logs = [trial.log(0).read_text() for trial in RunFolder(run).trials()]
    return sum(float(log.split("step_ms ")[1].split()[0]) for log in logs) / len(logs)


def traceml_verdict(case: Case, out: Path) -> str:
    """The same job under the same faults, started by TraceML's own launcher."""
    with staged(case) as stage, ExitStack() as stack:
        master = stage.network.hosts[0]
        nodes = []
        for rank in range(RANKS):
            command = [*stage.prefix(rank), str(Path(sys.executable).with_name("traceml")), "run", str(JOB)]
            command += ["--mode=summary", f"--nnodes={RANKS}", f"--node-rank={rank}", f"--master-addr={master.address}"]
            command += [f"--logs-dir={out}", "--run-name=run", "--args", *_arguments(case), "--traceml", "--steps=60"]
            env = os.environ | {"GLOO_SOCKET_IFNAME": master.interface, "OMP_NUM_THREADS": "1"}
            out.mkdir(parents=True, exist_ok=True)
            log = stack.enter_context((out / f"node-{rank}.log").open("w"))
            nodes.append(subprocess.Popen(["timeout", "120", *command], env=env, stdout=log, stderr=log))
        for node in nodes:
            node.wait()
    try:
        return json.loads((out / "run" / "final_summary.json").read_text())["primary_diagnosis"]["status"]
    except (OSError, KeyError):
        return "no summary"
