"""The spool: what a rank appends to node-local files while it runs. It never leaves the node and is not a format.

The trace is a series of frames of 64-bit integers: three row counts, that many step, collective and batch rows, and
the number of steps done so far. Times are on the host's monotonic clock.
"""

from pathlib import Path

# The timeline's accumulators. `loss_ns` is stored within `forward_ns`, and `tracer_ns` is left unexplained.
TOTALS = (
    "host_ns",
    "loss_ns",
    "data_ns",
    "forward_ns",
    "backward_ns",
    "optimizer_ns",
    "comm_ns",
    "checkpoint_ns",
    "gc_ns",
    "tracer_ns",
    "runq_ns",
    "read_ns",
    "blocked_ns",
    "read_bytes",
    "write_bytes",
    "samples",
    "validation_ns",
    "model_blocked_ns",
    "h2d_ns",
)
# Consecutive rows with one step number are parts of one step. A row owns the next `collectives` and `batches` rows.
STEP_ROW = ("step", "start_ns", "length_ns", "collectives", "batches", *TOTALS)
# `channel` is an index into the record's `channels`, which holds [group, kind, group size].
COLLECTIVE_ROW = ("channel", "seq", "payload_bytes", "start_ns", "lead_ns", "exposed_ns", "runq_ns", "cpu_ns")
BATCH_ROW = (
    "loader",
    "start_ns",
    "wait_ns",
    "background_ns",
    "batch_bytes",
    "wait_runq_ns",
    "sampler_cpu_ns",
    "sampler_blocked_ns",
    "worker",
    "first",
    "fetch_start_ns",
    "fetch_cpu_ns",
    "fetch_runq_ns",
    "fetch_storage_ns",
    "fetch_blocked_ns",
    "read_bytes",
    "major_faults",
    "upkeep_cpu_ns",
)


def trace_path(spool: Path, rank: int) -> Path:
    return spool / f"rank-{rank:05d}.trace"


def record_path(spool: Path, rank: int) -> Path:
    return spool / f"rank-{rank:05d}.json"


def profile_path(spool: Path, rank: int) -> Path:
    return spool / f"rank-{rank:05d}.pt.trace.json.gz"


def spooled_ranks(spool: Path) -> list[int]:
    return sorted(int(path.stem.removeprefix("rank-")) for path in spool.glob("rank-*[0-9].json"))
