"""Tells a gradual rise from a jump."""

import numpy as np

_BINS = 48
_FEWEST_STEPS = 40
_RISING_SHARE = 1 / 3  # of the slow steps, during which a drift still rises
_BETTER = 0.6  # of another fit's squared error, for a fit to be clearly the better one


def ramp_of(ms: np.ndarray) -> int | None:
    """The position where the series starts to rise, if a ramp fits it much better than a jump does.

    A ramp is flat, rises evenly, and is flat again. A jump is the ramp that rises at once.
    """
    if len(ms) < _FEWEST_STEPS:
        return None
    edges = np.linspace(0, len(ms), min(_BINS, len(ms)) + 1).astype(int)
    means = np.add.reduceat(ms, edges[:-1], dtype=float) / np.diff(edges)
    begins, ends = np.triu_indices(len(means) + 1, 1)
    shapes = np.clip((np.arange(len(means)) + 0.5 - begins[:, None]) / (ends - begins)[:, None], 0, 1)
    shapes -= shapes.mean(axis=1, keepdims=True)
    means -= means.mean()
    errors = means @ means - np.maximum(shapes @ means, 0) ** 2 / np.square(shapes).sum(axis=1)
    best = errors.argmin()
    gradual = ends[best] - begins[best] >= max(4, _RISING_SHARE * (len(means) - begins[best]))
    limit = min(_BETTER * errors[ends - begins <= 2].min(), _error_of_two_jumps(means) / _BETTER)
    return int(edges[begins[best]]) if gradual and errors[best] < limit else None


def _error_of_two_jumps(means: np.ndarray) -> float:
    """The squared error of the best three levels: one fault on top of another is no drift."""
    first, second = (each + 1 for each in np.triu_indices(len(means) - 1, 1))
    edges = np.stack([0 * first, first, second, 0 * first + len(means)])
    sums = np.diff(np.append(0, means.cumsum())[edges], axis=0)
    return float(means @ means - (sums**2 / np.diff(edges, axis=0)).sum(axis=0).max())
