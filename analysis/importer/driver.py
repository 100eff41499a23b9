"""Time in the CUDA driver. No event is named "context": the cost falls on whichever calls come first."""

import numpy as np

from .device import DeviceWork
from .roles import Role
from .spans import NOTHING, Spans
from .trace import Trace, spans_of

_SLOW_LAUNCH_NS = 1_000_000  # a launch takes about 10 microseconds
_STUCK_CALL_NS = 50_000_000  # longer than a scheduler keeps a ready thread waiting


def driver_time(trace: Trace, work: DeviceWork) -> dict[str, Spans]:
    """By part of CUDA's start-up, none overlapping another. The profiler's own cost is left out."""
    parts = {
        "module_loading": trace.spans(Role.MODULE_LOAD) | (spans_of(slow_first_launches(trace, work)) - work.spans()),
        "driver": trace.spans(Role.DRIVER_INIT),
        "context": trace.spans(Role.CONTEXT) | (_slow_calls(trace, work) - work.spans()),
        "allocations": trace.spans(Role.ALLOCATION),
    }
    taken = trace.spans(Role.PROFILER)
    for name, spans in parts.items():
        parts[name], taken = spans - taken, taken | spans
    return parts


def slow_first_launches(trace: Trace, work: DeviceWork) -> np.ndarray:
    """Launches that loaded their kernel: the first of that kernel, and slow with no work on the GPU to wait for."""
    kernels = work.having(Role.KERNEL, Role.COLLECTIVE).events
    firsts = kernels["correlation"][np.unique(kernels["name"], return_index=True)[1]]
    calls = trace.select(Role.LAUNCH)
    calls = calls[np.isin(calls["correlation"], firsts[firsts >= 0])]
    explained = work.spans() | trace.spans(Role.PROFILER)
    return calls[calls["end"] - calls["start"] - explained.within(calls["start"], calls["end"]) >= _SLOW_LAUNCH_NS]


def _slow_calls(trace: Trace, work: DeviceWork) -> Spans:
    """Calls that should return at once, and did not. Only the slow queries were kept when the file was read."""
    calls = trace.select(Role.QUERY, Role.COPY_CALL)
    if not len(calls):
        return NOTHING
    stuck = calls["end"] - calls["start"] >= _STUCK_CALL_NS
    cold = calls["start"] < (work.events["start"][0] if len(work) else 0)
    # A copy may wait for work that the trace does not hold, so it counts only where none was under way.
    queued = (work.launched < 0).any()
    return spans_of(calls[np.where(calls["role"] == Role.QUERY, stuck | cold, stuck & cold & ~queued)])
