"""Sets of time, as sorted spans that do not touch."""

from dataclasses import dataclass

import numpy as np

Times = np.ndarray


@dataclass(frozen=True)
class Spans:
    starts: Times
    ends: Times

    @staticmethod
    def of(starts: Times, ends: Times, bridge: int = 0) -> "Spans":
        """The union of any spans. Gaps of up to `bridge` between them are filled."""
        keep = ends > starts
        order = np.argsort(starts[keep], kind="stable")
        starts, reach = starts[keep][order], np.maximum.accumulate(ends[keep][order])
        if not len(starts):
            return Spans(starts, reach)
        gap = starts[1:] > reach[:-1] + bridge
        return Spans(starts[np.append(True, gap)], reach[np.append(gap, True)])

    @staticmethod
    def between(start: int, end: int) -> "Spans":
        return Spans.of(np.array([start], np.int64), np.array([end], np.int64))

    def __or__(self, other: "Spans") -> "Spans":
        return Spans.of(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __and__(self, other: "Spans") -> "Spans":
        return self - (self - other)

    def __sub__(self, other: "Spans") -> "Spans":
        if not len(other.starts):
            return self
        edges = np.sort(np.concatenate([self.starts, self.ends, other.starts, other.ends]), kind="stable")
        keep = self.contains(edges[:-1]) & ~other.contains(edges[:-1])
        return Spans.of(edges[:-1][keep], edges[1:][keep])

    def contains(self, times: Times) -> np.ndarray:
        return np.searchsorted(self.starts, times, "right") > np.searchsorted(self.ends, times, "right")

    def total(self) -> int:
        return int((self.ends - self.starts).sum())

    def within(self, starts: Times, ends: Times) -> Times:
        """How much of this set lies in each of the given spans."""
        return self._before(ends) - self._before(starts)

    def _before(self, times: Times) -> Times:
        if not len(self.starts):
            return np.zeros(len(times), np.int64)
        begun = np.searchsorted(self.starts, times, "right")
        sums = np.append(0, np.cumsum(self.ends - self.starts))
        return sums[begun] - np.where(begun > 0, np.maximum(self.ends[begun - 1] - times, 0), 0)


NOTHING = Spans.between(0, 0)


def enclosing(starts: Times, ends: Times, times: Times) -> np.ndarray:
    """For each time, the index of the last span to start before it, or -1 if that has ended. `starts` is sorted."""
    if not len(starts):
        return np.full(len(times), -1)
    index = np.searchsorted(starts, times, "right") - 1
    return np.where((index >= 0) & (times <= ends[index]), index, -1)
