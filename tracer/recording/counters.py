"""The kernel's counters that say whether a thread was on a core, waiting for one, or blocked on storage."""

import os
import resource
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from stallscope.host.machine import read_text

_BLOCK_BYTES = 512
_RUSAGE = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


def _open_schedstat(thread_id: int) -> int | None:
    try:
        return os.open(f"/proc/self/task/{thread_id}/schedstat", os.O_RDONLY)
    except OSError:
        return None


def _schedstat(descriptor: int) -> tuple[int, int]:
    on_core, run_queue, _ = os.pread(descriptor, 64, 0).split()
    return int(on_core), int(run_queue)


class ThreadCounters:
    """The counters of the thread that made this object."""

    def __init__(self) -> None:
        self._schedstat = _open_schedstat(threading.get_native_id())
        self.has_run_queue = self._schedstat is not None
        self._switches = self._runq_ns = 0
        self._last = self._read()

    def close_when_dropped(self) -> "ThreadCounters":
        """For a thread that may end long before its process."""
        if self._schedstat is not None:
            weakref.finalize(self, os.close, self._schedstat).atexit = False
        return self

    def _read(self) -> tuple[int, int, int, int, int, int]:
        usage = resource.getrusage(_RUSAGE)
        # Only a thread that has left its core can have waited for one. Some kernels count no switches.
        if self._schedstat is not None and (not (switches := usage[14] + usage[15]) or switches != self._switches):
            self._switches, self._runq_ns = switches, _schedstat(self._schedstat)[1]
        return time.thread_time_ns(), self._runq_ns, usage[9], usage[10], usage[7], usage[14]

    def advance(self, elapsed_ns: int) -> tuple[int, int, int, int, int]:
        """Since the last call, `elapsed_ns` ago: run-queue and blocked time, bytes read and written, major faults."""
        last, now = self._last, self._read()
        self._last = now
        runq = now[1] - last[1]
        # A thread that never gave up its core was not blocked: the missing time went to interrupts or the hypervisor.
        blocked = max(0, elapsed_ns - (now[0] - last[0]) - runq) if now[5] != last[5] or not now[5] else 0
        return runq, blocked, (now[2] - last[2]) * _BLOCK_BYTES, (now[3] - last[3]) * _BLOCK_BYTES, now[4] - last[4]


class OtherThreads:
    """What this process does outside the calling thread, in threads that have ended too."""

    def __init__(self) -> None:
        self._last = self._read()

    @staticmethod
    def _read() -> tuple[int, int, int]:
        process, own = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(_RUSAGE)
        cpu = time.process_time_ns() - time.thread_time_ns()
        return cpu, (process.ru_inblock - own.ru_inblock) * _BLOCK_BYTES, process.ru_majflt - own.ru_majflt

    def advance(self) -> list[int]:
        """Since the last call: time on cores, bytes read and major faults."""
        last, self._last = self._last, self._read()
        return [max(0, now - before) for now, before in zip(self._last, last, strict=True)]


class ThreadGroup:
    """The scheduler's counters of some other threads of this process."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[int, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._last)

    def watch(self, thread_ids: list[int]) -> None:
        for descriptor in self._last:
            os.close(descriptor)
        self._last = {found: (0, 0) for thread in thread_ids if (found := _open_schedstat(thread)) is not None}
        self.advance()

    def advance(self) -> list[tuple[int, int]]:
        """Each thread's time on a core and in the run queue since the last call."""
        spent = []
        for descriptor, before in self._last.items():
            with suppress(OSError, ValueError):  # the thread has ended
                self._last[descriptor] = now = _schedstat(descriptor)
                spent.append((now[0] - before[0], now[1] - before[1]))
        return spent


def native_threads() -> dict[int, str]:
    """The names of the threads that Python did not start, those that used most CPU time first."""
    python = {thread.native_id for thread in threading.enumerate()}
    python.add(os.getpid())  # after a fork, the main thread's `native_id` is still its parent's
    tasks = [task for task in Path("/proc/self/task").glob("*") if int(task.name) not in python]
    tasks.sort(key=lambda task: -int((read_text(task / "schedstat") or "0").split()[0]))
    return {int(task.name): read_text(task / "comm").strip() for task in tasks}
