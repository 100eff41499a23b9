"""The `gpu` block of the report."""

from typing import Any, Literal

from msgspec import Struct


class Calls(Struct):
    count: float
    time_ms: float | None


class CopyCalls(Calls):
    bytes: float | None
    gb_per_s: float | None
    hidden_ms: float | None  # of `time_ms`, while the GPU was computing
    non_blocking: float | None  # of `count`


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
    kernels: Calls | None
    collectives: Calls | None
    allocations: Calls | None
    module_loads: Calls | None
    longest_collective: dict[str, Any] | None
    copies: dict[str, CopyCalls] = {}
    syncs: dict[str, Calls] = {}
    sync_count: float | None
    syncs_after_copy: float | None
    allocation_retries: float | None
    context_bytes: float | None
    reserved_bytes: float | None
    pinned_bytes: float | None
    memory_bytes: float | None
    stray_contexts: list[UnneededContext]
    worker_contexts: list[UnneededContext]
    shared_gpus: list[list[int]]  # groups of ranks that have one GPU between them
    transports: list[str]
