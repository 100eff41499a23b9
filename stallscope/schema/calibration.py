"""The costs of a machine that prediction needs and that a run may not show.

`stallscope doctor` measures them with `workloads/hardware/calibration.py`, and each later trial stores them with its
host's description. A cost that was not measured takes the default below.
"""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple, TypedDict

MB = 1_000_000


class CalibrationRecord(TypedDict):
    """`calibration` in a host's description."""

    source: str  # what measured it
    measured_at: str  # ISO 8601, in UTC
    costs: dict[str, float]  # by the fields of `Calibration`


class Calibration(NamedTuple):
    """Times are CPU time, unless they are called a wait.

    Defaults are round figures from a 2-core x86 virtual machine with torch 2.13, except where a source is given.
    """

    worker_fork_ms: float = 15.0  # in the rank, for each loader worker
    worker_boot_ms: float = 15.0  # in the worker, before its first batch
    worker_stop_ms: float = 15.0
    worker_rewarm_ms: float = 15.0  # in the rank, whose pages are copied on write after a fork
    batch_send_ms: float = 1.5  # in the worker: each tensor travels as a file descriptor
    batch_send_ms_per_mb: float = 0.5  # and needs fresh shared memory
    batch_receive_ms: float = 1.5
    uncached_read_ms_per_mb: float = 1.0  # in the kernel, for a read that misses the page cache
    time_slice_ms: float = 3.0  # the wait for a core on which another thread computes
    gloo_ms_per_mb: float = 1.0  # sending, receiving and summing
    gloo_hop_ms: float = 0.4  # the wait for one small message
    cpu_cast_ms_per_mb: float = 0.5  # gradients to 16 bits and back
    # The probe measures none of the rest. The first depends on the link: 0.02 under socket pacing, 0.7 under `tc`.
    gloo_polling_cores: float = 0.4  # in use while gloo waits for a slow link. A run on such a link shows it
    gpu_cast_ms_per_mb: float = 0.005  # four bytes moved for each byte of gradients, at 800 GB/s of device memory
    nccl_hop_ms: float = 0.01  # NCCL's own model (graph/tuning.cc) has 1 to 14 microseconds for a hop


def measured_costs(records: Sequence[CalibrationRecord]) -> dict[str, float]:
    """The median over hosts of each cost that they measured. Unknown names and impossible values are left out."""
    found = {name: [record["costs"].get(name, -1) for record in records] for name in Calibration._fields}
    valid = {name: [value for value in values if 0 < value < math.inf] for name, values in found.items()}
    return {name: median(values) for name, values in valid.items() if values}
