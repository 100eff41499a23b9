"""How often a collective has to cross the link, one crossing after another. Each crossing takes the added latency."""

import math

from stallscope.schema import Settings
from stallscope.units import parse_duration

_GLOO_SEGMENT_BYTES = 2**20  # kMaxSegmentSize in gloo/allreduce.h
_GLOO_SEGMENTS_AT_ONCE = 2
_GLOO_THREADS = 2  # collectives that ProcessGroupGloo runs side by side


def added_ms(settings: Settings) -> float:
    return 1000 * parse_duration(settings.get("network.latency", 0))


def all_reduce_crossings(backend: str, ranks: int, nodes: int, payload_bytes: float) -> float:
    """gloo sends a segment only when its receiver has asked for it, and so crosses twice for each.

    NCCL streams, and takes a tree over the nodes where latency is what counts.
    """
    if backend == "nccl":
        return 2 * math.ceil(math.log2(nodes if nodes > 1 else ranks))
    per_rank = max(2, math.ceil(payload_bytes / _GLOO_SEGMENT_BYTES / ranks))
    in_each_half = math.ceil(per_rank * (ranks - 1) / _GLOO_SEGMENTS_AT_ONCE)
    return 2 * 2 * in_each_half


def broadcast_crossings(backend: str, ranks: int) -> float:
    """gloo's receivers have asked by the time that their senders are ready, except at the tree's root."""
    return math.ceil(math.log2(ranks)) + (backend == "gloo")


def overlap(backend: str, crossings: list[float]) -> float:
    """The share of several all-reduces' crossings that do not coincide with another's."""
    return max(max(crossings) / sum(crossings), 1 / _GLOO_THREADS) if backend == "gloo" else 1.0
