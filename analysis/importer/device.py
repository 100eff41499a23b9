"""The work on a trace's GPU, joined to the host calls that launched it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from .roles import DEVICE, H2D, Role
from .spans import NOTHING, Spans, Times
from .trace import Trace, spans_of

BEFORE_THE_TRACE = -1
_LAUNCH_LATENCY_NS = 2_000_000  # with room for the two clocks to disagree


@dataclass(frozen=True)
class DeviceWork:
    events: np.ndarray
    launched: Times  # when the host launched each event
    index: Any = None
    other_devices: int = 0

    def __len__(self) -> int:
        return len(self.events)

    def where(self, keep: np.ndarray) -> "DeviceWork":
        return DeviceWork(self.events[keep], self.launched[keep], self.index)

    def having(self, *roles: Role) -> "DeviceWork":
        return self.where(np.isin(self.events["role"], roles))

    def spans(self, *roles: Role) -> Spans:
        return spans_of(self.having(*roles).events if roles else self.events)


def device_work(trace: Trace) -> DeviceWork:
    """The work of the busiest GPU, where one process drives several."""
    events = trace.select(*DEVICE)
    busy: Counter[Any] = Counter()
    by_lane = np.bincount(events["lane"], events["end"] - events["start"] + 1)
    for lane in np.flatnonzero(by_lane):
        busy[trace.lanes[lane][0]] += by_lane[lane]
    if not busy:
        return DeviceWork(events, events["start"])
    index = busy.most_common(1)[0][0]
    events = events[np.isin(events["lane"], [i for i, lane in enumerate(trace.lanes) if lane[0] == index])]
    return DeviceWork(events, _launch_times(trace, events), index, len(busy) - 1)


def _launch_times(trace: Trace, events: np.ndarray) -> Times:
    """Correlation ids rise with time, so work whose launch is missing is placed by its neighbours' launches."""
    calls = trace.select(Role.LAUNCH, Role.COPY_CALL)
    calls = calls[calls["correlation"] >= 0]
    if not len(calls):
        return events["start"]
    calls = calls[np.argsort(calls["correlation"], kind="stable")]
    ids = events["correlation"]
    call = calls[np.minimum(np.searchsorted(calls["correlation"], ids), len(calls) - 1)]  # its own, or the next
    launched = np.where(call["correlation"] == ids, call["start"], np.minimum(call["start"], events["start"]))
    launched = np.where(ids < calls["correlation"][0], BEFORE_THE_TRACE, launched)
    return np.where((ids < 0) | (ids > calls["correlation"][-1]), events["start"], launched)


def unseen_work(trace: Trace, work: DeviceWork) -> Spans:
    """Where the GPU shows nothing although launched work is waiting, or the host is waiting for it.

    It is busy with something that the trace lacks: lost events, or another process.
    """
    waiting = work.where(~np.isin(work.events["role"], H2D))  # a copy may be waiting for the host to stage it
    queued = Spans.of(np.maximum(waiting.launched, 0), waiting.events["start"])
    gaps = (queued | trace.spans(Role.SYNC)) - work.spans() - trace.spans(Role.HOST_COLLECTIVE)
    long = gaps.ends - gaps.starts > _LAUNCH_LATENCY_NS
    return Spans(gaps.starts[long], gaps.ends[long])


def lost_kernels(trace: Trace, work: DeviceWork) -> Spans:
    """Where kernels that the trace lacks may have run: from their launch until the work launched next begins."""
    launch_names = [i for i, name in enumerate(trace.names) if "Launch" in name and "HostFunc" not in name]
    calls, seen = trace.select(Role.LAUNCH), trace.select(*DEVICE)["correlation"]
    if (seen < 0).all():  # nothing joins this trace's kernels to their launches
        return NOTHING
    lost = calls[np.isin(calls["name"], launch_names) & (calls["correlation"] >= 0)]
    lost = lost[~np.isin(lost["correlation"], seen)]
    order = np.argsort(work.launched, kind="stable")
    next_starts = np.append(work.events["start"][order], trace.events["end"].max())
    return Spans.of(lost["start"], next_starts[np.searchsorted(work.launched[order], lost["start"], "right")])
