"""Tells a model that has more to do from cores that have become slower.

Work takes up to twice as long while a neighbour shares its physical core, and no counter of the job shows that. But it
stretches the forward and the backward pass alike, whereas a fault is mostly in one of them.
"""

import numpy as np

from stallscope.schema import CAUSES

from .series import Series, evenly, spread

_SCATTER = 0.02  # of the model's time on a core, from step to step. Above it the cores are taken to be shared
_MOST_SLOWDOWN = 1.0
_UNLIKE = 0.5  # of the change in one pass, by which a neighbour may change the other more
_SLACK = 0.1  # of the model's time
_LEAST_PASS = 0.2  # of the model's time, for a pass to show the speed of the cores
_MOST_STEPS = 20_000


def due_to_machine_ms(series: Series, slow: np.ndarray, normal: np.ndarray) -> float:
    """How much of the change in the model's time on a core, per step, the speed of shared cores may explain."""
    before, after = series.on_core[normal], series.on_core[slow]
    whole_ms, slower_ms = float(before.mean()), float(after.mean() - before.mean())
    if not (_scatters(before) or _scatters(after)) or slower_ms > _MOST_SLOWDOWN * whole_ms:
        return 0.0
    usual, now = series.passes[:, normal].mean(axis=1), series.passes[:, slow].mean(axis=1)
    if usual.min() <= _LEAST_PASS * whole_ms:
        return slower_ms
    both = float((now / usual).min()) - 1
    return slower_ms if slower_ms <= whole_ms * (both + _UNLIKE * abs(both) + _SLACK) else whole_ms * both


def discount(by_cause: np.ndarray, machine_ms: float) -> None:
    """Takes that time out of `compute`, and the rest of it out of `straggler`."""
    compute, straggler = CAUSES.index("compute"), CAUSES.index("straggler")
    by_cause[compute] -= machine_ms
    by_cause[straggler] += min(by_cause[compute], 0)
    by_cause[compute] = max(by_cause[compute], 0)


def _scatters(ms: np.ndarray) -> bool:
    return len(ms) > 2 and spread(evenly(np.diff(ms), _MOST_STEPS)) / np.sqrt(2) > _SCATTER * ms.mean()
