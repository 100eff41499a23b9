"""How far the mean of n consecutive steps wanders by chance.

Step times on a shared machine are autocorrelated, so that is far more than 1/sqrt(n) says. It is therefore measured at
each scale, from the differences between neighbouring windows of that length, as in an Allan deviation.
"""

import numpy as np

from .series import spread

_FEWEST_WINDOWS = 6  # to measure the noise at a scale. At longer scales it is taken not to shrink any further
_MOST_WINDOWS = 2048
_LOCAL_WINDOWS = 16  # that a series must hold, for a few changes of level to leave the noise at that scale as it is
_ABRUPT_SIGMAS = 5


class Noise:
    def __init__(self, sums: np.ndarray) -> None:
        """`sums` are the series' cumulative sums, beginning with 0."""
        self._sums, count = sums, len(sums) - 1
        self._widths = [2**power for power in range((count // _FEWEST_WINDOWS).bit_length())]
        middles = (
            np.arange(width, count - width + 1, max(1, width // 4, count // _MOST_WINDOWS)) for width in self._widths
        )
        self._deviations = np.array(list(map(spread, map(self._jumps, middles, self._widths)))) / np.sqrt(2)

    def of_means(self, counts: np.ndarray) -> np.ndarray:
        """The standard deviation of the mean of so many steps."""
        return np.interp(counts, self._widths, self._deviations)

    def at_best(self, counts: np.ndarray) -> np.ndarray:
        """The same, if all that grows with the scale is due to real changes of level."""
        return np.interp(counts, self._widths, np.minimum.accumulate(self._deviations))

    def abrupt_jumps(self, edges: np.ndarray) -> np.ndarray:
        """The jump at each inner edge of these segments if it shows in the steps just beside it, and otherwise 0."""
        counts, found = np.diff(edges), np.zeros(len(edges) - 2)
        widest = max(8, edges[-1] // _LOCAL_WINDOWS)
        for width, deviation in zip(self._widths, self._deviations, strict=True):
            fits = np.flatnonzero((np.minimum(counts[:-1], counts[1:]) >= width) & (4 <= width <= widest))
            jumps = self._jumps(edges[fits + 1], width)
            clear = np.abs(jumps) > _ABRUPT_SIGMAS * np.sqrt(2) * deviation
            # On a slope, the difference between the windows grows with their width. At a jump it is there at once.
            clear &= np.abs(self._jumps(edges[fits + 1], width // 4)) > np.abs(jumps) / 2
            found[fits[clear]] = jumps[clear]
        return found

    def _jumps(self, middles: np.ndarray, width: int) -> np.ndarray:
        return (self._sums[middles + width] - 2 * self._sums[middles] + self._sums[middles - width]) / width
