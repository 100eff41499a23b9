"""Checks the blocked time that is charged to storage against the states in which the sampler found the processes.

A batch that read from a disk is charged all its blocked time, although it may also have slept or waited for a socket.
"""

import math

import numpy as np

from ..data.nodes import node_use
from ..data.trial import Columns, StoredTrial

_FEWEST_LOOKS = 30
_LOOK_S = 0.025
_WORTH_CHECKING = 0.05  # of the time waited for batches


def without_false_storage(trial: StoredTrial, batches: Columns) -> Columns:
    """The batches, with what the samples rule out moved from `fetch_storage_ns` to `fetch_blocked_ns`."""
    if not len(batches["rank"]) or batches["fetch_storage_ns"].sum() <= _WORTH_CHECKING * batches["wait_ns"].sum():
        return batches
    series = node_use(trial).series
    storage = batches["fetch_storage_ns"].copy()
    order = np.argsort(batches["rank"], kind="stable")
    for key, watched in series.get("watched_s", {}).items():
        rows = order[slice(*np.searchsorted(batches["rank"], [int(key[1]), int(key[1]) + 1], sorter=order))]
        if len(rows):
            waited = series.get("storage_wait_s", {}).get(key) or [(at, 0) for at, _ in watched]
            storage[rows] = storage[rows] * _borne_out(batches["fetch_start_ns"][rows], storage[rows], watched, waited)
    blocked = batches["fetch_blocked_ns"] + batches["fetch_storage_ns"] - storage
    return {**batches, "fetch_storage_ns": storage, "fetch_blocked_ns": blocked}


def _borne_out(
    starts: np.ndarray, storage_ns: np.ndarray, watched: list[tuple[int, float]], waited: list[tuple[int, float]]
) -> float:
    """The share of a rank's storage time that stands. It is all of it, unless the samples clearly say otherwise."""
    times = np.array([at for at, _ in watched])
    watched_s, waited_s = (np.diff([value for _, value in points], prepend=0) for points in (watched, waited))
    lasted_s = np.diff(times, prepend=times[0] - int(watched_s[0] * 1e9)) / 1e9
    begins = times - (lasted_s * 1e9).astype(np.int64)
    # A fetch counts where it lies wholly in an interval that was watched. Leaving the others out only spares them.
    interval = np.minimum(np.searchsorted(times, starts), len(times) - 1)
    inside = (starts >= begins[interval]) & (starts + storage_ns <= times[interval])
    claimed_s = (
        float((storage_ns * inside * np.minimum(watched_s / np.maximum(lasted_s, 1e-9), 1)[interval]).sum()) / 1e9
    )
    seen_s = float(waited_s[np.unique(interval[inside])].sum())
    most_s = seen_s + 3 * math.sqrt((seen_s + _LOOK_S) * _LOOK_S)
    return seen_s / claimed_s if claimed_s >= _FEWEST_LOOKS * _LOOK_S and most_s < claimed_s / 2 else 1.0
