"""Intervals that stay valid although the trials stop as soon as the answer looks clear.

Looking at Student's interval after every trial finds a difference sooner or later where there is none. A confidence
sequence holds at all sample sizes at once. This is the one for a normal mean of unknown variance, from the t-test's
likelihood ratio with a normal prior on the effect size (Wang and Ramdas, "Anytime-valid t-tests and confidence
sequences for Gaussian means with unknown variance").
"""

import math
from collections.abc import Mapping
from statistics import fmean, stdev
from typing import NamedTuple

ERROR_RATE = 0.05
FEWEST_REPEATS = 3  # with fewer the interval is infinite
DEFAULT_TOLERANCE = 0.02
_PRIOR = 0.1  # its precision. Any value is valid; a wide prior tells large differences after few repeats


def critical(count: int) -> float:
    """Half the interval's width, in standard errors of the mean of `count` values."""
    weight = count + _PRIOR
    root = (ERROR_RATE**2 * _PRIOR / weight) ** (1 / count)
    room = root * weight - _PRIOR
    return math.sqrt((count - 1) * weight * (1 - root) / room) if room > 0 else math.inf


def p_value(count: int, t: float) -> float:
    """Two-sided. It is under `ERROR_RATE` exactly where `t` is beyond `critical`."""
    explained = count / (count + _PRIOR) * t**2 / (t**2 + count - 1)
    return min(1.0, math.sqrt(1 + count / _PRIOR) * (1 - explained) ** (count / 2))


class Ratio(NamedTuple):
    """The ratio of two configs' times, with its interval. With too few pairs that is from 0 to infinity."""

    ratio: float
    low: float
    high: float
    p_value: float

    def settles(self, tolerance: float) -> bool:
        """Whether the difference is known to be larger than the tolerance, or known to be within it."""
        least, most = 1 / (1 + tolerance), 1 + tolerance
        return self.low > most or self.high < least or (least <= self.low and self.high <= most)


def paired_ratio(base: Mapping[int, float], new: Mapping[int, float]) -> Ratio | None:
    """New over base, from their times by round. Dividing within a round cancels the machine's drift."""
    logs = [math.log(new[number] / base[number]) for number in base if number in new]
    if not logs:
        return None
    mean = fmean(logs)
    if len(logs) < FEWEST_REPEATS:
        return Ratio(math.exp(mean), 0.0, math.inf, 1.0)
    error = stdev(logs) / math.sqrt(len(logs)) + 1e-12
    margin = critical(len(logs)) * error
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin), p_value(len(logs), mean / error))
