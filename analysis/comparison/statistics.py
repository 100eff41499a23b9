"""Intervals and tests over repeats. The trial is the unit: steps within one are correlated."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
SMALLEST_EFFECT = 0.01  # a machine drifts by this much between runs, however steady the repeats of each
_CAUSE_P, _CAUSE_EFFECT = 0.02, 0.08  # stricter than for the step, since there are several causes to try
_MOST_BORROWED = 4  # degrees of freedom


class Spread(NamedTuple):
    """Of the logarithms of repeats, since noise grows with the time measured."""

    squares: float = 0.0
    freedom: int = 0

    @classmethod
    def of(cls, *groups: Sequence[float]) -> "Spread":
        logs = [np.log(group) for group in groups if len(group)]
        return cls(sum(float(((each - each.mean()) ** 2).sum()) for each in logs), sum(len(each) - 1 for each in logs))


class Change(NamedTuple):
    """The ratio new / base. Without repeats on both sides it has no interval and no p-value."""

    ratio: float
    low: float | None = None
    high: float | None = None
    p_value: float | None = None


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's interval for the mean."""
    if len(values) < 2:
        return None
    half = critical(len(values) - 1) * float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return float(np.mean(values)) - half, float(np.mean(values)) + half


def change(base: Sequence[float], new: Sequence[float], sweep: Spread | None = None) -> Change:
    """Student's test on logarithms. Three repeats say little about noise, so some is borrowed from the whole sweep."""
    ratio = float(np.mean(new) / np.mean(base))
    if min(len(base), len(new)) < 2:
        return Change(ratio)
    squares, freedom = Spread.of(base, new)
    if sweep is not None and (others := sweep.freedom - freedom) > 0:
        borrowed = min(others, _MOST_BORROWED)
        squares, freedom = squares + max(0, sweep.squares - squares) * borrowed / others, freedom + borrowed
    error = max(math.sqrt(squares / freedom * (1 / len(base) + 1 / len(new))), 1e-12)
    widening = math.exp(critical(freedom) * error)
    return Change(ratio, ratio / widening, ratio * widening, p_value(freedom, math.log(ratio) / error))


def significant(changes: Sequence[Change]) -> list[bool | None]:
    """Holm's correction: the chance that any one of the changes is called real by mistake stays at 5%."""
    tested = sorted((each.p_value, index) for index, each in enumerate(changes) if each.p_value is not None)
    verdicts: list[bool | None] = [None] * len(changes)
    passing = True
    for place, (chance, index) in enumerate(tested):
        passing = passing and chance <= (1 - CONFIDENCE) / (len(tested) - place)
        verdicts[index] = passing and abs(changes[index].ratio - 1) >= SMALLEST_EFFECT
    return verdicts


def shifted_by_cause(base: np.ndarray, new: np.ndarray) -> bool:
    """Whether the causes show a change that noise in other causes hides in their sum. Rows are trials, columns causes.

    The causes that changed beyond their own noise must add up to much, and the sum must have moved with them.
    """
    freedom, moved = len(base) + len(new) - 2, new.mean(axis=0) - base.mean(axis=0)
    squares = sum(((side - side.mean(axis=0)) ** 2).sum(axis=0) for side in (base, new))
    errors = np.sqrt(squares / freedom * (1 / len(base) + 1 / len(new))) + 1e-12
    steady = sum(each for each, error in zip(moved, errors, strict=True) if p_value(freedom, each / error) < _CAUSE_P)
    return bool(abs(steady) >= _CAUSE_EFFECT * base.sum(axis=1).mean() and moved.sum() / steady >= 0.5)


@cache
def critical(freedom: int) -> float:
    low, high = 0.0, 1000.0
    while high - low > 1e-12:
        middle = (low + high) / 2
        low, high = (middle, high) if p_value(freedom, middle) > 1 - CONFIDENCE else (low, middle)
    return high


def p_value(freedom: int, t: float) -> float:
    """Two-sided. Whole degrees of freedom give a finite sum, which spares every report the import of SciPy."""
    angle, odd = math.atan(abs(t) / math.sqrt(freedom)), freedom % 2
    term, total = math.cos(angle) ** odd, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    inside = math.sin(angle) * total
    return max(0.0, 1 - ((angle + inside) * 2 / math.pi if odd else inside))
