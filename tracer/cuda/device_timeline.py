"""Follows the host's timeline on the GPU, and stores each step once the GPU has finished it."""

import time
from collections import deque
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

from stallscope.schema.gpu import GpuRecord

from ..probes.guard import Guard
from ..recording.recorder import Step
from ..recording.timeline import FORWARD, Timeline
from .api import Cuda
from .charge import COMPUTE, LOADING, STALLS, device_collectives, device_totals, host_paced_ns
from .clock import DeviceClock, Segment, SideCopy

_READ_EVERY = 256  # segments, within one long step
_MOST_SEGMENTS = 1_000_000
_RECENT_SEGMENTS = 128  # a copy on another stream runs at once, so beside the compute of earlier steps
_DRAIN_S = 5.0


@dataclass(slots=True)
class Call:
    """A copy or a sync that the script made."""

    table: str  # `copies` or `syncs`
    kind: str
    at_ns: int
    counts: dict[str, int]
    timed_by: Segment | SideCopy | None = None
    awaits_work: bool = False  # a sync whose length is the training stream at work, and not a copy


@dataclass
class _Pending:
    number: int
    start_ns: int
    step: Step
    segments: list[Segment]
    calls: list[Call]
    side_copies: list[SideCopy] = field(default_factory=list)


class DeviceTimeline:
    """Any failure hands the rank back to the host's timeline, and the trial gets no verdict."""

    def __init__(self, guard: Guard, cuda: Cuda, index: int, record: GpuRecord) -> None:
        self.index = index
        self.segments: list[Segment] = []
        self.calls: list[Call] = []
        self.steady_compute_ns: int | None = None
        self._guard, self._cuda, self._record = guard, cuda, record
        self._session, self._timeline = guard.session, guard.session.timeline
        self.clock = DeviceClock(cuda, index, self._timeline.since)
        self._pending: deque[_Pending] = deque()
        self._recent: deque[Segment] = deque(maxlen=_RECENT_SEGMENTS)
        self._stalls = [self._timeline.totals[column] for column in STALLS]
        self._collective_end_ns = self._longest_step_ns = 0
        self._marking = False

    def switched(self, ended: int, begun: int, span_ns: int) -> None:
        if self._marking:  # the garbage collector has interrupted the use of events
            return
        timeline, self._marking = self._timeline, True
        try:
            if get_ident() != timeline.thread:  # autograd's thread: the training thread is waiting for it
                timeline.short_waits_ns += span_ns
            before, self._stalls = self._stalls, [timeline.totals[column] for column in STALLS]
            if self._cuda.capturing():
                return
            stalls = tuple([max(0, now - then) for now, then in zip(self._stalls, before, strict=True)])
            self.segments.append(self.clock.mark(ended, timeline.since, stalls))
            if begun == FORWARD:
                self.clock.follow_stream()
            if len(self.segments) % _READ_EVERY == 0:
                with self._cuda.on(self.index):
                    self.clock.read()
                if len(self.segments) > _MOST_SEGMENTS:
                    raise OverflowError("the step does not end")
        except Exception as error:
            self._give_up(error)
        finally:
            self._marking = False

    def set_aside(self, start_ns: int, end_ns: int) -> None:
        for segment in reversed(self.segments):
            if segment.start_ns < start_ns:
                break
            segment.aside |= segment.start_ns < end_ns
        self.calls = [call for call in self.calls if not start_ns <= call.at_ns < end_ns]
        self._stalls = [self._timeline.totals[column] for column in STALLS]

    def clear(self) -> None:
        self.segments, self.calls, self._stalls = [], [], [0] * len(STALLS)

    def add_step(self, number: int, start_ns: int, timeline: Timeline) -> None:
        step = Step(timeline.since, timeline.totals, timeline.collectives, timeline.batches)
        side_copies = [call.timed_by for call in self.calls if isinstance(call.timed_by, SideCopy)]
        self._pending.append(_Pending(number, start_ns, step, self.segments, self.calls, side_copies))
        self._store_finished()

    def drain(self) -> None:
        """After the last step, wait for the GPU. It polls, since a GPU may be stuck in a collective for ever."""
        left, give_up = 0, 0.0
        while now_left := self._store_finished():
            if now_left != left:  # the host may be many steps ahead, and each gets its own time
                longest = max(self._longest_step_ns, *(each.step.since - each.start_ns for each in self._pending))
                left, give_up = now_left, time.monotonic() + _DRAIN_S + 2 * longest / 1e9
            elif time.monotonic() > give_up:
                break
            time.sleep(0.001)
        if self._pending:
            self._session.recorder.note(f"the GPU had not finished the last {len(self._pending)} steps, which are lost")
            self._pending.clear()

    def _store_finished(self) -> int:
        """Returns how many steps are left."""
        try:
            if not self._pending or self._cuda.capturing():
                return len(self._pending)
            self._marking = True
            with self._cuda.on(self.index):
                self.clock.read()
                while self._pending and self._finished(self._pending[0]):
                    self._store(self._pending[0])
                    self._pending.popleft()
        except Exception as error:
            self._give_up(error)
        finally:
            self._marking = False
        return len(self._pending)

    def _finished(self, pending: _Pending) -> bool:
        done = not pending.segments or pending.segments[-1].event is None
        return done and all(copy.ended.query() for copy in pending.side_copies)

    def _store(self, pending: _Pending) -> None:
        host, segments = pending.step, pending.segments
        if not segments:  # the step was captured in a CUDA graph, and nothing ran
            self._session.recorder.add_step(pending.number, pending.start_ns, host)
            return
        totals = device_totals(host.totals, segments)
        collectives, self._collective_end_ns = device_collectives(host, segments, self._collective_end_ns)
        for copy in pending.side_copies:
            self.clock.read_copy(copy)
        self._recent.extend(segment for segment in segments if segment.phase in COMPUTE)
        if pending.number >= self._session.warmup:
            self._count(pending)
        self.steady_compute_ns = max(sum(times[phase] for phase in LOADING) for times in (totals, host.totals))
        start = pending.start_ns + segments[0].lag_before_ns
        step = Step(start + sum(segment.device_ns for segment in segments), totals, collectives, host.batches)
        self._longest_step_ns = max(self._longest_step_ns, step.since - start)
        self._session.recorder.add_step(pending.number, start, step)

    def _count(self, pending: _Pending) -> None:
        record: Any = self._record
        record["steps"] = record.get("steps", 0) + 1
        record["host_paced_ns"] = record.get("host_paced_ns", 0) + host_paced_ns(pending.segments)
        for call in pending.calls:
            counts = {"count": 1, **call.counts}
            if (timed := call.timed_by) is not None:
                hidden = 0 if isinstance(timed, Segment) else _hidden_ns(timed, self._recent)
                counts.update(time_ns=timed.device_ns, hidden_ns=hidden)
            record["syncs_after_copy"] = record.get("syncs_after_copy", 0) + counts.pop("after_copy", 0)
            tally = record.setdefault(call.table, {}).setdefault(call.kind, {})
            for name, count in counts.items():
                tally[name] = tally.get(name, 0) + count

    def _give_up(self, error: Exception) -> None:
        self._timeline.device = None
        self._session.record["timeline"] = "host"
        self._guard.fail(error)
        while self._pending:
            pending = self._pending.popleft()
            self._session.recorder.add_step(pending.number, pending.start_ns, pending.step)


def _hidden_ns(copy: SideCopy, computing: deque[Segment]) -> int:
    end = copy.at_ns + copy.device_ns
    return sum(max(0, min(end, each.at_ns + each.device_ns) - max(copy.at_ns, each.at_ns)) for each in computing)
