"""Samples a node while a trial runs, from the process that supervises the ranks."""

import os
import random
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import psutil

from stallscope.host import machine
from stallscope.host.calibration import stored_calibration
from stallscope.store.files import write_json
from stallscope.store.layout import TrialFolder

METRICS = {
    "cpu_busy_s": "Core-seconds that the node spent working.",
    "cpu_iowait_s": "Core-seconds idle with storage requests outstanding.",
    "cpu_steal_s": "Core-seconds that the hypervisor gave to others.",
    "cpu_throttled_s": "Seconds that the job's cgroup was held back by its CPU quota.",
    "disk_read_bytes": "Bytes read, per disk.",
    "disk_write_bytes": "Bytes written, per disk.",
    "net_sent_bytes": "Bytes sent, per interface.",
    "net_received_bytes": "Bytes received, per interface.",
    "memory_available_bytes": "Memory that can be had without swapping.",
    "swap_used_bytes": "Swap in use.",
    "shm_used_bytes": "Use of `/dev/shm`.",
    "watched_s": "Seconds for which the states of each rank and its workers were sampled: while a disk is being read.",
    "storage_wait_s": "Process-seconds in which they were found in the state that waiting for storage gives.",
    "pss_bytes": "PSS of each rank with all its child processes.",
    "workers_pss_bytes": "The part of `pss_bytes` that is in the children: loader workers.",
}

Reading = tuple[str, str, float]
_CPU_SHARE = 0.002  # of one core, for each of the two kinds of reading
_TICK_S = 0.025
_MOST_ROWS = 200_000
_MOST_THREADS = 16


class StateWatch:
    """A process that waits for storage is in state D, and one that sleeps or waits for a socket is not."""

    def __init__(self) -> None:
        self._seconds: Counter[Any] = Counter()

    def look(self, pids: dict[int, int], tick_s: float) -> None:
        for rank, pid in pids.items():
            if os.path.exists(f"/proc/{pid}/task/{pid}/children"):  # else its workers cannot be found cheaply
                self._seconds.update({("watched_s", rank): tick_s, ("storage_wait_s", rank): tick_s * _waiting(pid)})

    def readings(self) -> Iterator[Reading]:
        return ((metric, str(rank), seconds) for (metric, rank), seconds in self._seconds.items())


def _waiting(pid: int, *, any_thread: bool = False) -> int:
    """Of a process and its descendants. A loader worker may read in threads of its own."""
    threads = [str(pid)]
    if any_thread:
        with suppress(OSError):
            threads = os.listdir(f"/proc/{pid}/task")
    states = (machine.read_text(f"/proc/{pid}/task/{each}/stat").rpartition(") ")[2][:1] for each in threads)
    children = machine.read_text(f"/proc/{pid}/task/{pid}/children").split()
    waiting = len(threads) > _MOST_THREADS or "D" in states  # what is too costly to look at is not ruled out
    return waiting + sum(_waiting(int(child), any_thread=True) for child in children)


class NodeSampler:
    """`pids` maps ranks to their processes, and may be added to while sampling."""

    def __init__(self, pids: dict[int, int]) -> None:
        self._pids = pids
        self._rows: list[tuple[int, str, str, float]] = []
        self._peaks: dict[str, float] = {}
        self._interval_s = 1.0
        self._states = StateWatch()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="stallscope-sampler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def peak(self, metric: str) -> float | None:
        """The highest reading so far, summed over ranks, disks or interfaces."""
        return self._peaks.get(metric)

    def save(self, trial: TrialFolder) -> None:
        from stallscope.store.parquet import write_table  # pyarrow is not loaded while the ranks are measured

        host = socket.gethostname()
        used = {(metric, name) for _, metric, name, value in self._rows if value or not name}
        rows = [(host, *row) for row in self._rows if row[1:3] in used]
        names = ("host", "time_ns", "metric", "name", "value")
        write_table(trial.samples(host), "samples", dict(zip(names, zip(*rows, strict=True), strict=False)))
        facts = machine.describe()
        write_json(trial.machine(host), {**facts, "calibration": stored_calibration(facts)})

    def _run(self) -> None:
        cost_s = self._take(_node_readings())
        memory_due = time.monotonic()
        reading_disk = False
        while self._pause(max(self._interval_s, min(cost_s / _CPU_SHARE, 2)), watching=reading_disk):
            read_before = self.peak("disk_read_bytes")
            cost_s = self._take(_node_readings())
            reading_disk = self.peak("disk_read_bytes") != read_before
            self._take(self._states.readings())
            if time.monotonic() >= memory_due:  # PSS walks the page tables, so it is read as often as its cost allows
                memory_due = time.monotonic() + self._take(self._memory_readings()) / _CPU_SHARE
            if len(self._rows) > _MOST_ROWS:
                self._thin()
        self._take(_node_readings())

    def _pause(self, seconds: float, *, watching: bool) -> bool:
        """Wait until the next reading is due. False once the sampler is stopped."""
        due = time.monotonic() + seconds
        while (left := due - time.monotonic()) > 0:
            tick_s = min(left, random.uniform(0.5, 1.5) * _TICK_S) if watching else left  # not in time with the loop
            if self._stopped.wait(tick_s):
                return False
            if watching:
                self._states.look(dict(self._pids), tick_s)
        return True

    def _take(self, readings: Iterator[Reading]) -> float:
        """Store the readings, and return the CPU time that they took."""
        began, now = time.thread_time(), time.time_ns()
        totals: dict[str, float] = {}
        with suppress(OSError, psutil.Error, NotImplementedError):  # a sandbox may hide a file; keep the rest
            for metric, name, value in readings:
                self._rows.append((now, metric, name, value))
                totals[metric] = totals.get(metric, 0) + value
        for metric, total in totals.items():
            self._peaks[metric] = max(total, self._peaks.get(metric, 0))
        return time.thread_time() - began

    def _thin(self) -> None:
        dropped = set(sorted({row[0] for row in self._rows if row[1] == "cpu_busy_s"})[1::2])
        self._rows = [row for row in self._rows if row[0] not in dropped]
        self._interval_s *= 2

    def _memory_readings(self) -> Iterator[Reading]:
        for rank, pid in list(self._pids.items()):
            with suppress(psutil.Error):
                children = psutil.Process(pid).children(recursive=True)
                if (own := machine.pss_bytes(pid)) is not None:
                    workers = sum(machine.pss_bytes(child.pid) or 0 for child in children)
                    yield "pss_bytes", str(rank), own + workers
                    yield "workers_pss_bytes", str(rank), workers


def _node_readings() -> Iterator[Reading]:
    cpu = psutil.cpu_times()._asdict()
    yield "cpu_busy_s", "", sum(cpu.get(name, 0) for name in ("user", "nice", "system", "irq", "softirq"))
    yield from ((f"cpu_{name}_s", "", cpu[name]) for name in ("iowait", "steal") if name in cpu)
    if (throttled := _throttled_s()) is not None:
        yield "cpu_throttled_s", "", throttled
    if memory := machine.meminfo():
        yield "memory_available_bytes", "", memory.get("MemAvailable", 0)
        yield "swap_used_bytes", "", memory.get("SwapTotal", 0) - memory.get("SwapFree", 0)
    if shm := machine.shm_bytes():
        yield "shm_used_bytes", "", shm[1]
    for name, traffic in psutil.net_io_counters(pernic=True, nowrap=False).items():
        yield "net_sent_bytes", name, traffic.bytes_sent
        yield "net_received_bytes", name, traffic.bytes_recv
    for name, disk in psutil.disk_io_counters(perdisk=True, nowrap=False).items():
        yield "disk_read_bytes", name, disk.read_bytes
        yield "disk_write_bytes", name, disk.write_bytes


def _throttled_s() -> float | None:
    texts = [machine.read_text(folder / "cpu.stat").split() for folder in machine.cgroup_folders("cpu")]
    fields = [field for words in texts for field in zip(words[::2], words[1::2], strict=False)]
    per_second = {"throttled_usec": 1e6, "throttled_time": 1e9}
    return max((int(count) / per_second[name] for name, count in fields if name in per_second), default=None)
