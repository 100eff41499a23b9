"""The spool: what a rank appends to node-local files while it runs. It never leaves the node and is not a format.

The trace is a series of frames of 64-bit integers: three row counts, that many step, collective and batch rows, and
the number of steps done so far. Times are on the host's monotonic clock.
"""

from operator import itemgetter
from pathlib import Path

from .tables import BATCHES, COLLECTIVES, STEPS, Column


def _spooled(table: tuple[Column, ...]) -> list[str]:
    return [column.name for column in table if column.spooled and column.type != "string"]


# The timeline's accumulators. The probes compare phases, and rely on the order of the first three.
# `loss_ns` is stored within `forward_ns`, and `tracer_ns` is left unexplained.
_FIRST = ("host_ns", "loss_ns", "data_ns", "tracer_ns")
TOTALS = (*_FIRST, *(name for name in _spooled(STEPS) if name not in (*_FIRST, "start_ns")))
# Consecutive rows with one step number are parts of one step. A row owns the next `collectives` and `batches` rows.
STEP_ROW = ("step", "start_ns", "length_ns", "collectives", "batches", *TOTALS)
# `channel` is an index into the record's `channels`, which holds [group, kind, group size].
# `phase` is an index into TOTALS, and `peer` is NO_PEER for all but sends and receives.
COLLECTIVE_ROW = ("channel", "phase", *_spooled(COLLECTIVES))
NO_PEER = -1
# A pipeline's passes lie among the collectives, in these columns. Their channels are negative: ~index into PASS_KINDS.
PASS_IN_COLLECTIVE_ROW = {"stage": "peer", "microbatch": "seq", "start_ns": "start_ns", "duration_ns": "exposed_ns"}
BATCH_ROW = tuple(_spooled(BATCHES))

# Each takes a dict of values by column name, and gives the row.
collective_row, batch_row = itemgetter(*COLLECTIVE_ROW), itemgetter(*BATCH_ROW)


def trace_path(spool: Path, rank: int) -> Path:
    return spool / f"rank-{rank:05d}.trace"


def record_path(spool: Path, rank: int) -> Path:
    return spool / f"rank-{rank:05d}.json"


def profile_path(spool: Path, rank: int) -> Path:
    return spool / f"rank-{rank:05d}.pt.trace.json.gz"
