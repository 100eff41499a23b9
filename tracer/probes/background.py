"""Records batches that another thread takes from a loader, as a prefetcher does ahead of the training thread."""

import threading
from collections import deque
from time import perf_counter_ns
from typing import NamedTuple

from ..recording.counters import ThreadCounters
from ..recording.timeline import Stall, Timeline
from ..recording.validation import Source

_MOST_PENDING = 10_000
_STEPS_TO_TRAIN = 3  # in a row. A validation pass lies within one step


class Asked(NamedTuple):
    source: Source
    start_ns: int


class _Thread(threading.local):
    counters: ThreadCounters | None = None
    waiting = False


class Background:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._thread = _Thread()
        self._rows: deque[tuple[Source, tuple[int, ...]]] = deque(maxlen=_MOST_PENDING)
        self._streaks: dict[Source, int] = {}

    def begin(self, source: Source) -> Asked | None:
        thread = self._thread
        if thread.waiting:  # a loader inside a dataset
            return None
        source.facts["background_thread"] = thread.waiting = True
        thread.counters = thread.counters or ThreadCounters().close_when_dropped()
        thread.counters.advance(0)
        return Asked(source, perf_counter_ns())

    def end(self, asked: Asked) -> tuple[int, Stall]:
        """How long the thread waited, and for what."""
        thread, wait = self._thread, perf_counter_ns() - asked.start_ns
        assert thread.counters is not None
        thread.waiting = False
        runq, blocked, read, _, faults = thread.counters.advance(wait)
        storage = blocked if read or faults else 0
        return wait, Stall(min(runq, wait), storage, blocked - storage, read, faults)

    def add(self, source: Source, row: tuple[int, ...]) -> None:
        self._rows.append((source, row))

    def hand_over(self) -> None:
        """Called by the training thread as a step ends, since only that thread may touch the timeline."""
        if not self._rows and not self._streaks:
            return
        rows = [self._rows.popleft() for _ in range(len(self._rows))]
        self._timeline.batches += [row for _, row in rows]
        self._streaks = {source: self._streaks.get(source, 0) + 1 for source, _ in rows}
        for source, steps in self._streaks.items():
            if steps == _STEPS_TO_TRAIN:
                source.trains = source.facts["trains"] = True
