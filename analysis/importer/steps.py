"""Where a trace's steps begin and end."""

from dataclasses import dataclass

import numpy as np

from .device import DeviceWork
from .roles import Role
from .spans import Spans, Times, enclosing
from .trace import Trace

_LIKE_THE_OTHERS = 0.2


@dataclass(frozen=True)
class Steps:
    numbers: list[int]  # the same step has the same number on every rank
    host_starts: Times
    host_ends: Times
    starts: Times  # on the device's timeline, where there is one
    ends: Times
    inferred: bool

    def __len__(self) -> int:
        return len(self.numbers)

    def at(self, host_times: Times) -> np.ndarray:
        """The step that the host was in at each time, or -1."""
        return enclosing(self.host_starts, self.host_ends, host_times)

    def spans(self) -> Spans:
        return Spans.of(self.starts, self.ends)


def find_steps(trace: Trace, work: DeviceWork) -> Steps:
    marks = trace.select(Role.STEP)
    if len(marks):
        marks = marks[np.sort(np.unique(marks["name"], return_index=True)[1])] if _doubled(marks) else marks
        numbers = [int(trace.names[name].rpartition("#")[2]) for name in marks["name"]]
        starts = marks["start"]
        ends = np.minimum(marks["end"], np.append(starts[1:], marks["end"][-1]))
    else:
        numbers, starts, ends = _from_optimizer(trace)
    return Steps(numbers, starts, ends, *_on_device(starts, ends, work), inferred=not len(marks))


def _doubled(marks: np.ndarray) -> bool:
    """Whether a step is marked twice at once, as when two threads or categories record it."""
    return bool(np.any((marks["name"][1:] == marks["name"][:-1]) & (marks["start"][1:] < marks["end"][:-1])))


def _from_optimizer(trace: Trace) -> tuple[list[int], Times, Times]:
    """A step ends with the last optimizer of a round."""
    calls = trace.select(Role.OPTIMIZER)
    calls = calls[calls["end"] > np.append(-1, np.maximum.accumulate(calls["end"]))[:-1]]  # not the wrapped ones
    if not len(calls):
        return [], calls["start"], calls["end"]
    if len(backward := trace.select(Role.BACKWARD)):
        passes_before = np.searchsorted(backward["start"], calls["end"])
        calls = calls[np.append(np.diff(passes_before) > 0, True)]
    ends = calls["end"][calls["name"] == calls["name"][-1]]
    starts = np.append(0, ends[:-1])
    numbers = list(range(len(ends)))
    if len(ends) > 1 and abs(ends[0] - (usual := np.median(np.diff(ends)))) > _LIKE_THE_OTHERS * usual:
        return numbers[1:], starts[1:], ends[1:]  # the trace began in the middle of a step, or with start-up
    return numbers, starts, ends


def _on_device(starts: Times, ends: Times, work: DeviceWork) -> tuple[Times, Times]:
    """A step lasts until the GPU has done what the step launched, and the next cannot begin before that."""
    if not len(work) or not len(starts):
        return starts, ends
    order = np.argsort(work.launched, kind="stable")
    launched, done = work.launched[order], np.append(0, np.maximum.accumulate(work.events["end"][order]))
    device_ends = np.maximum(ends, done[np.searchsorted(launched, ends)])
    device_starts = np.maximum(starts, done[np.searchsorted(launched, starts)])
    return device_starts, device_ends
