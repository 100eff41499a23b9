"""Times the host's phases on the GPU, with events that are read once they have completed."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter_ns

from .api import Cuda, Event

_DRIFT = 2e-4  # more than two clocks disagree by, so that drift is never taken for a backlog


@dataclass(slots=True)
class Segment:
    """One stay of the host in one phase, and what that stretch of the stream took on the GPU."""

    phase: int
    start_ns: int  # on the host's clock
    host_ns: int
    stalls: tuple[int, ...]
    event: Event | None  # at its end; None once it has been read
    aside: bool = False
    least_lag_ns: int = 0
    at_ns: int = 0  # when the GPU reached its start, on the GPU's clock
    device_ns: int = 0
    lag_before_ns: int = 0  # how far the GPU was behind the host at its start
    lag_after_ns: int = 0
    syncs: Sequence[tuple[int, int]] = ()  # when the host began and ceased to wait for the GPU's work

    @property
    def exposed_ns(self) -> int:
        """How much of the host's time here came after the GPU had run out of earlier work, and outside syncs."""
        caught_up = self.start_ns + self.lag_before_ns
        waited = sum([max(0, end - max(start, caught_up)) for start, end in self.syncs])
        return min(self.device_ns, max(0, self.host_ns - self.lag_before_ns - waited))


@dataclass(slots=True)
class SideCopy:
    """A copy on another stream."""

    began: Event
    ended: Event
    at_ns: int = 0
    device_ns: int = 0


class DeviceClock:
    def __init__(self, cuda: Cuda, index: int, now_ns: int) -> None:
        self.stream = cuda.stream(index)
        self.unread: deque[Segment] = deque()
        self.syncs: list[tuple[int, int]] = []  # of the open segment
        self._cuda, self._index = cuda, index
        self._made: list[Event] = []  # never let go: destroying an event in a forked worker aborts it
        self._spare: list[Event] = []
        self._last, self._last_at, self._lag = self.record(self.stream), 0, 0
        self._marked_ns = now_ns

    def follow_stream(self) -> None:
        self.stream = self._cuda.stream(self._index)

    def record(self, stream: object) -> Event:
        if not self._spare:
            self._made.append(self._cuda.new_event())
            self._spare.append(self._made[-1])
        event = self._spare.pop()
        event.record(stream)
        return event

    def mark(self, phase: int, now_ns: int, stalls: tuple[int, ...]) -> Segment:
        segment = Segment(phase, self._marked_ns, now_ns - self._marked_ns, stalls, self.record(self.stream))
        if self.syncs:
            segment.syncs, self.syncs = self.syncs, []
        self._marked_ns = now_ns
        self.unread.append(segment)
        return segment

    def read(self) -> None:
        """Take in the events that have completed. It never waits."""
        while self.unread:
            segment, asked_at = self.unread[0], perf_counter_ns()
            event = segment.event
            if event is None or not (event.query() and self._last.query()):
                segment.least_lag_ns = asked_at - segment.start_ns - segment.host_ns
                return
            segment.at_ns, segment.device_ns = self._last_at, max(0, round(self._last.elapsed_time(event) * 1e6))
            lag = self._lag + segment.device_ns - round(segment.host_ns * (1 + _DRIFT))
            segment.lag_before_ns, segment.lag_after_ns = self._lag, max(0, lag, segment.least_lag_ns)
            self._spare.append(self._last)
            self._last, self._last_at, self._lag = event, self._last_at + segment.device_ns, segment.lag_after_ns
            segment.event = None
            self.unread.popleft()

    def read_copy(self, copy: SideCopy) -> None:
        """Place a completed copy on the GPU's clock. At least one segment must have been read."""
        copy.at_ns = self._last_at + round(self._last.elapsed_time(copy.began) * 1e6)
        copy.device_ns = round(copy.began.elapsed_time(copy.ended) * 1e6)
        self._spare += (copy.began, copy.ended)
