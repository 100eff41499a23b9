"""Matches collectives across ranks by group and sequence, and tells transfer from waiting. No clocks are compared."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..data.trial import Columns
from .grid import NS_PER_MS, Grid

# In these some ranks can return before others have arrived, so a short exposure does not show who came last.
ONE_SIDED = ("broadcast", "buffers", "reduce", "gather", "scatter", "send", "recv")

# A rank's own backend threads take its core now and then. One more busy thread on the core takes half of it.
_UNCROWDED, _CROWDED = 0.15, 0.4
_COPY_NS_PER_BYTE = 2  # a slow core's cost of sending, receiving and adding over TCP
_TURN_NS = 1_500_000  # half of a scheduler's time slice
_FEWEST_FOR_STEADY = 5


@dataclass(frozen=True)
class Matched:
    """One entry per rank and collective, inside the grid. Ranks and steps are positions in the grid."""

    rank: np.ndarray
    step: np.ndarray
    kind: np.ndarray  # into `kinds`
    kinds: np.ndarray
    group_size: np.ndarray
    payload_bytes: np.ndarray
    exposed_ms: np.ndarray
    last_rank: np.ndarray
    waiting_ms: np.ndarray  # for `last_rank` to arrive
    starved_ms: np.ndarray  # of the rest: the threads that move the data had no core
    bounded: bool = False  # the collectives' whole lengths are known, and transfer cannot exceed the shortest

    @property
    def transfer_ms(self) -> np.ndarray:
        return self.exposed_ms - self.waiting_ms - self.starved_ms


def match(rows: Columns, grid: Grid, queued: np.ndarray) -> Matched:
    """`queued` is, for each rank and step, the share of its running time that the rank waited for a core."""
    cells = grid.cells(rows)
    inside = cells >= 0
    rank, step = np.divmod(cells[inside], len(grid.steps))

    def column(name: str) -> np.ndarray:
        return rows[name][inside] if name in rows else np.zeros(len(rank), np.int64)

    exposed, lead = column("exposed_ns"), column("lead_ns")
    which = _dense(column("seq") * len(rows["group_names"]) + column("group"))
    last = _row_with_least(exposed, which)
    if "lead_ns" in rows:
        one_sided = np.isin(rows["kind_names"], ONE_SIDED)[column("kind")]
        if one_sided.any():
            last = np.where(one_sided, _row_with_least(-lead, which), last)
    waiting = np.maximum(exposed - exposed[last], 0)
    if "lead_ns" in rows:  # a rank is late only by its own work: the rest is how unevenly the last collective ended
        waiting = np.clip(lead[last] - lead, 0, waiting)
    if bounded := "duration_ns" in rows:
        duration = column("duration_ns")
        two_sided = ~np.isin(rows["kind_names"], ONE_SIDED)[column("kind")]
        waiting = np.maximum(waiting, (exposed - duration[_row_with_least(duration, which)]) * two_sided)

    starved = np.zeros(len(rank))
    if queued.max() > _UNCROWDED:
        # gloo's threads also queue behind each other while cores are idle. That is its latency, not starvation.
        crowded = np.clip((queued[rank, step] - _UNCROWDED) / (_CROWDED - _UNCROWDED), 0, 1)
        runq = (column("runq_ns") * crowded).astype(np.int64)
        message = column("payload_bytes") * len(rows["kind_names"]) + column("kind")
        on_wire = _steady_exposure(exposed, last, message) - _starvation_bound(column, float(queued.mean(axis=1).max()))
        starved = np.clip(exposed - waiting - np.maximum(on_wire, 0), 0, runq[_row_with_least(-runq, which)])
    return Matched(
        rank=rank,
        step=step,
        kind=column("kind"),
        kinds=rows["kind_names"],
        group_size=column("group_size"),
        payload_bytes=column("payload_bytes"),
        exposed_ms=exposed / NS_PER_MS,
        last_rank=rank[last],
        waiting_ms=waiting / NS_PER_MS,
        starved_ms=starved / NS_PER_MS,
        bounded=bounded,
    )


def _steady_exposure(exposed: np.ndarray, last: np.ndarray, message: np.ndarray) -> np.ndarray:
    """What nearly every collective of the row's kind and size took. A link is steady, and a scheduler is not."""
    shortest = np.flatnonzero(last == np.arange(len(last)))
    messages, group, counts = np.unique(message[shortest], return_inverse=True, return_counts=True)
    ordered = exposed[shortest][np.lexsort((exposed[shortest], group))]
    steady = np.where(counts >= _FEWEST_FOR_STEADY, ordered[np.cumsum(counts) - counts + counts // 10], 0)
    return steady[np.searchsorted(messages, message[last])]


def _starvation_bound(column: Callable[[str], np.ndarray], queued: float) -> np.ndarray:
    """The most that starvation adds to every collective: its copying is stretched, and each round waits for a turn."""
    rounds = 2 * (column("group_size").astype(np.int64) - 1)
    return queued / max(1 - queued, 0.01) * (column("payload_bytes") * _COPY_NS_PER_BYTE + rounds * _TURN_NS)


def _dense(keys: np.ndarray) -> np.ndarray:
    if len(keys) and int(keys.max()) - int(keys.min()) <= 4 * len(keys):
        return keys - keys.min()
    return np.unique(keys, return_inverse=True)[1]


def _row_with_least(values: np.ndarray, which: np.ndarray) -> np.ndarray:
    """For each row, the row of the same collective that has the least value."""
    least = np.full(which.max(initial=0) + 1, np.iinfo(np.int64).max)
    np.minimum.at(least, which, values)
    winners = np.flatnonzero(values == least[which])
    row = np.zeros(len(least), np.int64)
    row[which[winners]] = winners
    return row[which]
