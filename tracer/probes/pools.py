"""Finds the thread pools of BLAS, OpenMP, OpenCV and their like that are at work in this process.

A pool's size alone says nothing: every process that imports NumPy has a large one, and most never use it.
"""

import os
import sys
from time import thread_time_ns

from stallscope.host.machine import read_text
from stallscope.schema.observed import ThreadPools

from ..recording.counters import native_threads

_AT_WORK = 0.2  # of the main thread's CPU time, for the other threads together
_ALIKE = 0.25  # of the busiest thread's CPU time, for a thread to count as one of its pool
_LEAST_CPU_NS = 5_000_000
_SET_BY_THREADPOOLCTL = "KMP_DUPLICATE_LIB_OK"  # as it is imported. The script must not notice
_NAMES = {"openblas": "OpenBLAS", "mkl": "MKL", "blis": "BLIS", "openmp": "OpenMP"}


class PoolWatch:
    """Make and use it in the main thread."""

    def __init__(self) -> None:
        self._own_ns, self._others_ns = thread_time_ns(), _pool_cpu_ns()

    def at_work(self) -> ThreadPools | None:
        """The pools, if they have done a fair part of the work since the last look.

        An idle pool also spins for a moment after it starts, so a later look overrules an earlier one.
        """
        own_before, others_before = self._own_ns, self._others_ns
        self._own_ns, self._others_ns = thread_time_ns(), _pool_cpu_ns()
        spent = [now - others_before.get(thread, 0) for thread, now in self._others_ns.items()]
        if sum(spent) < max(_LEAST_CPU_NS, _AT_WORK * (self._own_ns - own_before)):
            return None
        return ThreadPools(threads=1 + sum(each >= _ALIKE * max(spent) for each in spent), libraries=_pool_sizes())


def _pool_cpu_ns() -> dict[int, int]:
    own_name = read_text("/proc/self/comm").strip()  # a pool's threads inherit it, while gloo and CUDA name theirs
    pool = (thread for thread, name in native_threads().items() if name == own_name)
    return {thread: int((read_text(f"/proc/self/task/{thread}/schedstat") or "0").split()[0]) for thread in pool}


def _pool_sizes() -> dict[str, int]:
    was_set = _SET_BY_THREADPOOLCTL in os.environ
    from threadpoolctl import threadpool_info

    if not was_set:
        os.environ.pop(_SET_BY_THREADPOOLCTL, None)
    sizes = [
        (_NAMES.get(pool["internal_api"], pool["internal_api"]), pool["num_threads"]) for pool in threadpool_info()
    ]
    if opencv := sys.modules.get("cv2"):
        sizes.append(("OpenCV", opencv.getNumThreads()))
    return {name: size for name, size in sorted(sizes) if size > 1}
