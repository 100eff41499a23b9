"""Finds the steps that are far longer than their neighbours, and the period with which they come."""

from collections.abc import Iterator

import numpy as np

from .levels import FEWEST_STEPS
from .series import Shape, Stretch, runs, spread

FEWEST_RECURRING = 4
_BLOCK = 2 * FEWEST_STEPS
_SIGMAS = 5
_LEAST_SHARE = 0.2  # of a step, that a stall adds to it
_REGULAR_SHARE = 0.7  # of the gaps between stalls, that must be one period long
_TOLERANCE = 0.05  # of the period: a checkpoint that goes by the clock does not keep to a number of steps
_NEIGHBOURS = 100  # steps on each side of a stall, that it is compared with


class Stalls:
    """`levelled` is the series without the stalls that have been taken from it."""

    def __init__(self, cause: str | None, ms: np.ndarray, steps: np.ndarray, step_ms: float) -> None:
        self._cause, self._steps = cause, steps
        self.levelled = ms.copy()
        self._level = _local_level(ms)
        self._extra = ms - self._level
        noise = spread(np.diff(ms)[:: 1 + len(ms) // 2**16]) / np.sqrt(2)
        self._long = self._extra > max(_LEAST_SHARE * step_ms, _SIGMAS * noise)
        starts, stops = runs(self._long)
        self._starts, self._stops = starts[stops - starts < FEWEST_STEPS], stops[stops - starts < FEWEST_STEPS]
        sums = np.append(0, np.cumsum(self._extra, dtype=float))
        self._costs = sums[self._stops] - sums[self._starts]

    def take_periodic(self, shortest_period: int) -> Iterator[Stretch]:
        """Smaller stalls may lie between the periodic ones, so ever smaller ones are left out until a period shows."""
        least = 0.0
        while (chosen := np.flatnonzero(self._costs >= least)).size >= FEWEST_RECURRING:
            found = period_of(self._steps[self._starts[chosen]], self._starts[chosen])
            if found and found[0] >= shortest_period:
                yield self._take(chosen[found[1]], "recurring", found[0])
                least = 0
            else:
                least = 1.5 * self._costs[chosen].min()

    def take_single(self, least_ms: float) -> Iterator[Stretch]:
        """The stalls that cost that much each. Many of them are one stretch."""
        if (chosen := np.flatnonzero(self._costs >= least_ms)).size >= FEWEST_RECURRING:
            yield self._take(chosen, "recurring")
        else:
            yield from (self._take(np.array([index]), "stall") for index in chosen[::-1])

    def _take(self, chosen: np.ndarray, shape: Shape, period: int | None = None) -> Stretch:
        starts, counts = self._starts[chosen], (self._stops - self._starts)[chosen]
        slow = np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)
        first = max(0, slow[0] - _NEIGHBOURS)
        normal = first + np.flatnonzero(~self._long[first : slow[-1] + _NEIGHBOURS])
        self.levelled[slow] = self._level[slow]
        self._starts, self._stops, self._costs = (
            np.delete(each, chosen) for each in (self._starts, self._stops, self._costs)
        )
        return Stretch(shape, self._cause, slow, normal, float(self._extra[slow].mean()), period)


def period_of(steps: np.ndarray, positions: np.ndarray) -> tuple[int, slice] | None:
    """The period of events at these steps, and which of them keep to it. A gap with missing steps says nothing."""
    gaps = np.diff(steps)
    whole = gaps == np.diff(positions)
    if whole.sum() < FEWEST_RECURRING - 1:
        return None
    period = int(np.median(gaps[whole]))
    regular = np.abs(gaps - period) <= _TOLERANCE * period
    if regular[whole].mean() < _REGULAR_SHARE:
        return None
    kept = np.flatnonzero(regular | ~whole)
    return period, slice(kept[0], kept[-1] + 2)


def _local_level(ms: np.ndarray) -> np.ndarray:
    """The highest median of a step's block and the two beside it, so that the edge of a shift is no stall."""
    blocks = np.pad(ms, (0, -len(ms) % _BLOCK), "reflect").reshape(-1, _BLOCK)
    medians = np.pad(np.sort(blocks, axis=1)[:, (_BLOCK - 1) // 2], 1, "edge")
    return np.maximum.reduce([medians[:-2], medians[1:-1], medians[2:]]).repeat(_BLOCK)[: len(ms)]
