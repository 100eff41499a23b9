"""The node sampler beside 8 ranks with 16 workers each, while a disk is being read."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator

from stallscope.host.sampler import NodeSampler

from . import Figure

RANKS, WORKERS = 8, 16
_RESIDENT_BYTES = 300_000_000  # about what importing torch maps. Reading PSS walks each process's pages
_THREADS = 3  # as in a loader worker: its own, its queue's and the tracer's


def measure(seconds: float) -> Iterator[Figure]:
    resident = bytearray(b"x") * _RESIDENT_BYTES
    pids = {rank: _start_rank(reads=not rank) for rank in range(RANKS)}
    try:
        time.sleep(2)
        sampler, began, began_cpu = NodeSampler(pids), time.monotonic(), time.process_time()
        sampler.start()
        time.sleep(seconds)
        sampler.stop()
        share = (time.process_time() - began_cpu) / (time.monotonic() - began)
    finally:
        for pid in pids.values():
            os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    del resident
    yield Figure("sampler: share of a core", 100 * share, "%", most=2)
    watched = (sampler.peak("watched_s") or 0) / RANKS / seconds
    yield Figure("sampler: time without a watch on the states", 100 * (1 - watched), "%", most=25)
    yield Figure("sampler: looks at each process", (sampler.peak("state_looks") or 0) / RANKS / seconds, "a second")


def _start_rank(reads: bool) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        is_worker = any(os.fork() == 0 for _ in range(WORKERS))
        for _ in range(_THREADS - 1):
            threading.Thread(target=signal.pause, daemon=True).start()
        if reads and not is_worker:
            _read_the_disk()
        signal.pause()
    finally:
        os._exit(0)


def _read_the_disk() -> None:
    with tempfile.TemporaryFile(dir="/var/tmp") as file:
        file.write(os.urandom(2**16))
        file.flush()
        os.fsync(file.fileno())
        while True:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            os.pread(file.fileno(), 2**16, 0)
            time.sleep(0.2)
