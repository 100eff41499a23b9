"""What a run's collectives cost with another link, another payload or another number of ranks."""

import math
from dataclasses import dataclass

import numpy as np

from stallscope.schema import Settings
from stallscope.schema.calibration import MB
from stallscope.units import parse_bandwidth, parse_size

from . import latency
from .link import Link, hops, ring
from .replay import StepTraffic, Transfer
from .scenario import Assumptions, Scenario

ETHERNET_PAYLOAD = 1448 / 1514  # of a frame, for TCP with timestamps at an MTU of 1500
_MOST_BUCKETS = 6  # more are simulated in groups


@dataclass(frozen=True)
class CollectivePlan:
    traffic: list[StepTraffic]
    buckets: list[tuple[float, Transfer]]
    casting_ms: float  # added to each backward pass that reduces

    @property
    def polling_ms(self) -> float:
        """The CPU time that a rank's backend spends in a step on waiting for the link."""
        reductions = np.mean([step.reductions for step in self.traffic])
        return float(reductions * sum(transfer.polling * transfer.wire for _, transfer in self.buckets))


def collectives(
    link: Link, scenario: Scenario, assumed: Assumptions, ranks: int, nodes: int, steps: np.ndarray
) -> CollectivePlan:
    """The traffic of the recorded `steps` (positions) and the transfer of each bucket, for `ranks` ranks on `nodes`."""
    settings, costs, gloo = scenario.settings, link.costs, link.backend == "gloo"
    if ranks == 1:
        return CollectivePlan([StepTraffic()] * len(steps), [], 0)
    ms_per_byte = _pace(link, settings, across_hosts=nodes > 1)
    halving = (settings["network.compression"] != "none") - link.halved if "network.compression" in settings else 0
    cast_ms_per_mb = costs.cpu_cast_ms_per_mb if gloo else costs.gpu_cast_ms_per_mb
    casting = halving * link.model["gradient_bytes"] / MB * cast_ms_per_mb
    before = max(2, link.ranks)
    more_hops = hops(link.backend, ranks) / hops(link.backend, before)
    more_hops = max(1 + (more_hops - 1) * assumed.guess_factor, min(more_hops, 1))
    charged = "transfer" not in scenario.without
    if "comm_runq" in scenario.without and not link.ms_per_byte:
        link = link.slowed(1 / link.starvation)

    buckets = _grouped(_buckets(link, settings))
    delay_ms = latency.added_ms(settings) * charged

    def crossings(payload: float) -> float:
        return latency.all_reduce_crossings(link.backend, ranks, nodes, payload)

    each = [crossings(share * link.payload_bytes / 2**halving) for _, share in _buckets(link, settings)]
    overlap = latency.overlap(link.backend, each) * assumed.guess_factor

    def transfer(payload: float, count: int) -> Transfer:
        sent, fixed = payload * ring(ranks), count * link.latency_ms(before) * more_hops
        wire, cpu = fixed + sent * ms_per_byte, fixed + link.work_ms(sent)
        delayed = delay_ms * count * crossings(payload / count) * overlap
        if not charged or not gloo:
            return Transfer(wire * charged + delayed, 0)
        idle = max(0.0, wire - cpu)  # gloo waits for the link
        queueing = min(idle, count * hops("gloo", ranks) * costs.time_slice_ms)
        wire = max(wire, cpu) + delayed if delayed else wire
        return Transfer(wire, cpu, queueing, min(1, costs.gloo_polling_cores) * idle / max(wire, 1e-9))

    def repriced(spent: np.ndarray, sent: np.ndarray, bytes_growth: float, hops_growth: float) -> list[float]:
        """Blocking collectives are replayed as they were, but for what the change does to them."""
        own_pace = link.work_ms(1)
        was, now = max(link.ms_per_byte, own_pace), max(ms_per_byte, own_pace) * bytes_growth
        by_bytes = np.minimum(spent, sent * was)
        after = by_bytes * now / was if 0 < now <= was else by_bytes * (now > 0) + sent * max(now - was, 0)
        return (charged * ((spent - by_bytes) * hops_growth + after))[steps].tolist()

    broadcasts = repriced(link.broadcast_ms, link.broadcast_bytes, 1, math.log2(ranks) / math.log2(before))
    blocking = repriced(link.blocking_ms, link.blocking_bytes, ring(ranks) / ring(before), more_hops)
    if delay_ms:
        calls, sent = link.blocking_calls[steps], link.blocking_bytes[steps] / ring(before)
        each = [count * crossings(size / max(1, count)) for count, size in zip(calls, sent, strict=True)]
        blocking = (blocking + delay_ms * np.array(each)).tolist()
        per_broadcast_ms = delay_ms * latency.broadcast_crossings(link.backend, ranks)
        broadcasts = (broadcasts + per_broadcast_ms * link.broadcasts[steps]).tolist()
    syncing = bool(settings.get("network.sync", True) and link.payload_bytes)
    recorded = zip(link.reductions[steps].tolist(), broadcasts, blocking, link.blocking_ms[steps], strict=True)
    return CollectivePlan(
        [
            StepTraffic(count * syncing, first, Transfer(wire, 0) if was else None)
            for count, first, wire, was in recorded
        ],
        [(ready, transfer(share * link.payload_bytes / 2**halving, count)) for ready, share, count in buckets],
        casting,
    )


def _pace(link: Link, settings: Settings, across_hosts: bool) -> float:
    """Milliseconds for each byte on the wire. A link that is faster than the run's own cap never has a slower pace."""
    if "network.bandwidth" not in settings:
        return link.ms_per_byte
    bits_per_s = parse_bandwidth(settings["network.bandwidth"])
    asked = 8000 / bits_per_s / (ETHERNET_PAYLOAD if across_hosts else 1) if bits_per_s else 0
    if not link.link_bound:
        return max(asked, link.ms_per_byte)
    if not link.cap_bits_per_s or not bits_per_s:
        return asked
    pick = min if bits_per_s > link.cap_bits_per_s else max
    return link.ms_per_byte if bits_per_s == link.cap_bits_per_s else pick(asked, link.ms_per_byte)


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
