"""The `gpu` block of the report."""

from typing import Any, Literal

from msgspec import Struct

from .gpu import HiddenSync


class Calls(Struct):
    count: float
    time_ms: float | None


class CopyCalls(Calls):
    bytes: float | None
    gb_per_s: float | None
    hidden_ms: float | None  # of `time_ms`, what the training stream did not wait for
    non_blocking: float | None  # of `count`


class PhaseTimes(Struct):
    host_ms: float  # launching it; an upper bound where a full launch queue blocked the host
    device_ms: float  # while the GPU had a backlog


class UnneededContext(Struct):
    rank: int
    index: int | None
    bytes: int | None


class GpuSummary(Struct, kw_only=True):
    """Means over the ranks, per step or over the whole trace. Memory is that of the largest rank."""

    name: str | None
    per: Literal["step", "trace"]
    activity_ms: dict[str, float | None]
    host_paced_ms: float | None
    phases_ms: dict[str, PhaseTimes] = {}  # live: forward, backward and optimizer
    kernels: Calls | None
    collectives: Calls | None
    allocations: Calls | None
    module_loads: Calls | None
    longest_collective: dict[str, Any] | None
    copies: dict[str, CopyCalls] = {}
    syncs: dict[str, Calls] = {}
    sync_count: float | None
    syncs_after_copy: float | None
    hidden_syncs: list[HiddenSync] = []  # live: those inside operators, of the first rank that has any
    untimed_allocations: float | None = None  # live: of `allocations`
    allocation_retries: float | None
    context_bytes: float | None
    reserved_bytes: float | None
    pinned_bytes: float | None
    memory_bytes: float | None
    stray_contexts: list[UnneededContext]
    worker_contexts: list[UnneededContext]
    shared_gpus: list[list[int]]  # groups of ranks that have one GPU between them
    transports: list[str]
