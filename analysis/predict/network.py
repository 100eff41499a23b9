"""What a run's collectives cost with another link, another payload or another number of ranks."""

import math
from dataclasses import dataclass

import numpy as np

from stallscope.schema import Settings
from stallscope.units import parse_bandwidth, parse_size

from .link import GLOO_MS_PER_BYTE, HOP_MS, Link, hops, ring
from .replay import Traffic, Transfer
from .scenario import Assumptions, Scenario

# Guesses, since no run measures them.
_HALVING_MS_PER_BYTE = {"gloo": 0.5e-6, "nccl": 0.005e-6}  # casting a byte of gradients down and up again
_TURN_MS = 3.0  # a time slice of Linux's scheduler: what gloo waits for a busy core at each hop
_GLOO_POLLING = 0.4  # of a core, for as long as gloo waits for the link

_ETHERNET_PAYLOAD = 1448 / 1514
_MOST_BUCKETS = 6  # more are simulated in groups


@dataclass(frozen=True)
class Collectives:
    traffic: list[Traffic]
    buckets: list[tuple[float, Transfer]]
    casting_ms: float  # added to each backward pass that reduces


def collectives(
    link: Link, scenario: Scenario, assumed: Assumptions, ranks: int, across_hosts: bool, steps: np.ndarray
) -> Collectives:
    settings = scenario.settings
    if ranks == 1:
        return Collectives([Traffic()] * len(steps), [], 0)
    ms_per_byte = _pace(link, settings, across_hosts)
    halving = (settings["network.compression"] != "none") - link.halved if "network.compression" in settings else 0
    casting = halving * link.model.get("gradient_bytes", 0) * _HALVING_MS_PER_BYTE[link.backend] * assumed.guessed_costs
    before = max(2, link.ranks)
    more_hops = hops(link.backend, ranks) / hops(link.backend, before)
    more_hops = max(1 + (more_hops - 1) * assumed.guessed_costs, min(more_hops, 1))
    costs = "transfer" not in scenario.without

    effort = assumed.guessed_costs if link.ms_per_byte or link.ranks == 1 else link.effort
    if "comm_runq" in scenario.without and not link.ms_per_byte:
        effort /= link.starvation
    latency = HOP_MS[link.backend] * hops(link.backend, before) * more_hops * effort

    def transfer(payload: float, count: int) -> Transfer:
        wire = payload * ring(ranks) * ms_per_byte
        own_work = count * latency + payload * ring(ranks) * GLOO_MS_PER_BYTE * effort
        cpu = own_work + wire * min(1, _GLOO_POLLING * assumed.guessed_costs) if link.backend == "gloo" else 0
        queueing = count * hops(link.backend, ranks) * _TURN_MS * assumed.guessed_costs * bool(cpu and wire)
        return Transfer((wire + count * latency) * costs, min(cpu, max(own_work, wire)) * costs, queueing * costs)

    def repriced(spent: np.ndarray, sent: np.ndarray, bytes_growth: float, hops_growth: float) -> list[float]:
        """Blocking collectives are replayed as they were, but for what the change does to them."""
        own_pace = GLOO_MS_PER_BYTE * link.effort * (link.backend == "gloo")
        was, now = max(link.ms_per_byte, own_pace), max(ms_per_byte, own_pace) * bytes_growth
        by_bytes = np.minimum(spent, sent * was)
        after = by_bytes * now / was if 0 < now <= was else by_bytes * (now > 0) + sent * max(now - was, 0)
        return (costs * ((spent - by_bytes) * hops_growth + after))[steps].tolist()

    broadcasts = repriced(link.broadcast_ms, link.broadcast_bytes, 1, math.log2(ranks) / math.log2(before))
    blocking = repriced(link.blocking_ms, link.blocking_bytes, ring(ranks) / ring(before), more_hops)
    syncing = bool(settings.get("network.sync", True) and link.payload_bytes)
    recorded = zip(link.reductions[steps].tolist(), broadcasts, blocking, link.blocking_ms[steps], strict=True)
    return Collectives(
        [Traffic(count * syncing, first, Transfer(wire, 0) if was else None) for count, first, wire, was in recorded],
        [
            (ready, transfer(share * link.payload_bytes / 2**halving, count))
            for ready, share, count in _grouped(_buckets(link, settings))
        ],
        casting,
    )


def _pace(link: Link, settings: Settings, across_hosts: bool) -> float:
    if "network.bandwidth" not in settings:
        return link.ms_per_byte
    bits_per_s = parse_bandwidth(settings["network.bandwidth"])
    asked = 8000 / bits_per_s / (_ETHERNET_PAYLOAD if across_hosts else 1) if bits_per_s else 0
    return asked if link.link_bound else max(asked, link.ms_per_byte)


def _buckets(link: Link, settings: Settings) -> list[tuple[float, float]]:
    """DDP closes a bucket once it holds the cap."""
    if "network.bucket_size" not in settings:
        return link.buckets
    cap = parse_size(settings["network.bucket_size"]) / link.model["gradient_bytes"]
    buckets, closed = [], 0.0
    for ready, share in link.model["gradients_ready"]:
        if share - closed >= cap or share >= 1 > closed:
            buckets.append((ready, share - closed))
            closed = share
    return buckets or link.buckets


def _grouped(buckets: list[tuple[float, float]]) -> list[tuple[float, float, int]]:
    """The last bucket is the one that nothing hides, so it stays alone. A group goes when its first would."""
    groups = [part.tolist() for part in np.array_split(np.arange(len(buckets) - 1), _MOST_BUCKETS - 1) if len(part)]
    groups.append([len(buckets) - 1])
    return [(buckets[group[0]][0], sum(buckets[index][1] for index in group), len(group)) for group in groups]
