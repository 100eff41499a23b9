"""Follows, step by step, the rank that the others waited for. Its time is the step's time."""

import numpy as np

from .collectives import Matched

Parts = dict[str, np.ndarray]


def last_ranks(comm_ms: np.ndarray) -> np.ndarray:
    """The rank that waited least in each step. Steps with no collective belong with the next step that has one."""
    synced = comm_ms.max(axis=0) > 0
    rounds = np.cumsum(synced) - synced
    starts = np.flatnonzero(np.diff(rounds, prepend=-1))
    return np.add.reduceat(comm_ms, starts, axis=1).argmin(axis=0)[rounds]


def charge(own: Parts, comm_ms: np.ndarray, total_ms: np.ndarray, last: np.ndarray, matched: Matched) -> Parts:
    """Milliseconds per step for each part."""
    steps = np.arange(len(last))
    parts = {part: values[last, steps].astype(float) for part, values in own.items()}
    if "compute" in own:
        peers = _median_of_others(own["compute"], last)
        parts["straggler"] = np.maximum(parts["compute"] - peers, 0)
        parts["compute"] -= parts["straggler"]

    mine = np.flatnonzero(matched.rank == last[matched.step])
    step = matched.step[mine]
    waiting, starved = matched.waiting_ms[mine], matched.starved_ms[mine]
    late = waiting > 0
    _charge_waiting(parts, own, step[late], last[step[late]], matched.last_rank[mine][late], waiting[late])

    moving = np.maximum(comm_ms[last, steps] - np.bincount(step, waiting, len(last)), 0)
    starved = np.minimum(np.bincount(step, starved, len(last)), moving)
    # Ranks do not leave a collective at the same moment. Where the one that left late is the next step's last rank,
    # the path runs through the end of its collective, which no single rank's steps show.
    handed_over = (total_ms.mean(axis=0) - total_ms[last, steps]).mean()
    handed_over = float(np.clip(handed_over, -moving.mean(), comm_ms.mean() - comm_ms[last, steps].mean()))
    if matched.bounded and handed_over > 0:  # it is waiting, for a rank that was already late when the trace began
        _charge_waiting(parts, own, steps, last, last, np.full(len(steps), handed_over))
        handed_over = 0
    stretch = 1 + handed_over / moving.mean() if moving.any() else 1
    parts["transfer"] = (moving - starved) * stretch
    if "runq" in own:
        parts["comm_runq"] = starved * stretch
    return parts


def _median_of_others(values: np.ndarray, last: np.ndarray) -> np.ndarray:
    ranks, steps = values.shape
    if ranks == 1:
        return values[0]
    others = np.arange(ranks) != last[:, None]
    return np.median(values.T[others].reshape(steps, ranks - 1), axis=1)


def _charge_waiting(
    parts: Parts, own: Parts, step: np.ndarray, waiter: np.ndarray, late: np.ndarray, waiting_ms: np.ndarray
) -> None:
    """With several collectives in a step, even its last rank waits in some. It goes to what the late rank did more of.

    Where the step's totals do not show enough of a difference, the rest is spread over all that the late rank did.
    """
    if not len(step) or not own:
        return
    count = len(next(iter(parts.values())))
    theirs = np.array([values[late, step] for values in own.values()], dtype=float)
    excess = np.maximum(theirs - np.array([values[waiter, step] for values in own.values()]), 0)
    pair = np.unique(late * count + step, return_inverse=True)[1]
    shown = np.minimum(excess.sum(axis=0) / np.bincount(pair, waiting_ms)[pair], 1)
    shares = shown * _normalised(excess) + (1 - shown) * _normalised(theirs)
    for part, share in zip(own, shares, strict=True):
        parts["straggler" if part == "compute" else part] += np.bincount(step, share * waiting_ms, count)


def _normalised(weights: np.ndarray) -> np.ndarray:
    return weights / np.maximum(weights.sum(axis=0), 1e-12)
