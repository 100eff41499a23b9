"""What a run shows of its collectives and of the link under them. Bytes are those that one rank sends."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..attribution.traffic import _BUS_FACTOR, _bucket_tails
from .cast import recorded_hosts
from .recording import COMPUTE, Recording

# Guesses, which a run that is not held back by its link scales to what it measured.
GLOO_MS_PER_BYTE = 1e-6  # of CPU time, in the kernel's TCP and in summing
HOP_MS = {"gloo": 0.4, "nccl": 0.01}

_LINK_BOUND = 2  # traffic that takes this many times the backend's own work is held back by the link
_SMALL_BYTES = 64 * 1024


@dataclass(frozen=True)
class Link:
    """Arrays are per recorded step."""

    backend: str
    ranks: int
    model: dict[str, Any]
    payload_bytes: float  # of one reduction of the gradients
    buckets: list[tuple[float, float]]  # the fraction of backward when it is ready, and its share of the bytes
    reductions: np.ndarray
    gradients_ms: float  # a step's wait for them, on the rank that came last
    broadcast_ms: np.ndarray
    broadcast_bytes: np.ndarray
    blocking_ms: np.ndarray
    blocking_bytes: np.ndarray
    starvation: float  # how much longer than their CPU time the ranks' threads took
    link_bound: bool = False  # whether a faster link would help
    ms_per_byte: float = 0  # on the wire; 0 where gloo's own work hides it
    effort: float = 1  # gloo's own work, over the guess; it is measured where the link does not hide it

    @property
    def halved(self) -> bool:
        return 0 < self.model.get("sent_bytes", 0) < self.model.get("gradient_bytes", 0)

    def slowed(self, factor: float) -> "Link":
        if self.ms_per_byte:
            return replace(self, ms_per_byte=self.ms_per_byte * factor)
        return replace(self, effort=self.effort * factor)


def ring(ranks: int) -> float:
    return 2 * (ranks - 1) / ranks


def hops(backend: str, ranks: int) -> float:
    """gloo passes each message round a ring twice. NCCL turns to a tree where that is shorter."""
    return min(2 * (ranks - 1), 4 * math.log2(ranks) if backend == "nccl" else math.inf)


def link_of(recording: Recording) -> Link:
    """Its pace is a first estimate, which a replay refines."""
    trial, budget, first = recording.trial, recording.budget, recording.records[0]
    rows, count, ranks = budget.collectives, len(budget.lengths), trial.world_size
    on_path = np.flatnonzero(rows.rank == budget.last[rows.step]) if budget.last is not None else np.zeros(0, int)
    kinds = rows.kinds[rows.kind[on_path]] if len(on_path) else np.zeros(0, str)
    step, payload, size = rows.step[on_path], rows.payload_bytes[on_path], np.maximum(rows.group_size[on_path], 1)
    spent = rows.exposed_ms[on_path] - rows.waiting_ms[on_path]
    spent = spent * (budget.part_ms("transfer", "comm_runq") * count / max(spent.sum(), 1e-9))
    sent = payload.astype(float)
    for kind, factor in _BUS_FACTOR.items():
        sent[kinds == kind] *= (factor * (size - 1) / size)[kinds == kind]
    gradients, buffers = kinds == "gradients", kinds == "buffers"
    blocking = ~gradients & ~buffers

    def per_step(chosen: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(step[chosen], values[chosen], count)

    model = max(first.get("models") or [{}], key=lambda each: each.get("gradient_bytes", 0))
    tails = _bucket_tails(trial) or [(1.0, 1.0)]
    link = Link(
        backend="nccl" if "nccl" in (first.get("backend") or "") or (ranks == 1 and recording.on_gpu) else "gloo",
        ranks=ranks,
        model=model,
        payload_bytes=float(payload[gradients].mean())
        if gradients.any()
        else model.get("gradient_bytes", 0) * (ranks == 1),
        buckets=[(ready, tail - rest) for (tail, ready), (rest, _) in zip(tails, [*tails[1:], (0, 0)], strict=True)],
        reductions=np.bincount(step[gradients], minlength=count) if ranks > 1 else np.ones(count, int),
        gradients_ms=float(spent[gradients].sum()) / count,
        broadcast_ms=per_step(buffers, spent),
        broadcast_bytes=per_step(buffers, sent),
        blocking_ms=per_step(blocking, spent),
        blocking_bytes=per_step(blocking, sent),
        starvation=1 if recording.on_gpu else 1 + recording.mean("runq") / max(recording.mean(*COMPUTE), 1e-9),
    )
    if ranks > 1 and link.payload_bytes:
        return _paced_by_gradients(link, recording)
    if (large := blocking & (payload >= _SMALL_BYTES)).any():
        ms_per_byte = float(spent[large].sum() / max(1, sent[large].sum()))
        return _judged(link, recording, ms_per_byte, ms_per_byte / GLOO_MS_PER_BYTE)
    return link


def _paced_by_gradients(link: Link, recording: Recording) -> Link:
    """The wait ends when the last bucket does. That is set by the bucket from which on the link never rests."""
    reductions = float(link.reductions.mean())
    exposed = link.gradients_ms / reductions
    backward = recording.mean("backward") * link.starvation / max(1, reductions, recording.mean("batches"))
    latency = HOP_MS[link.backend] * hops(link.backend, link.ranks)
    paces, efforts = [], []
    for index, (ready, _) in enumerate(link.buckets):
        shares = [share for _, share in link.buckets[index:]]
        sent = sum(shares) * link.payload_bytes * ring(link.ranks)
        took, fixed = exposed + (1 - ready) * backward, latency * len(shares)
        paces.append(max(took - fixed, took / 2) / max(1, sent))
        efforts.append(took / (fixed + sent * GLOO_MS_PER_BYTE))
    return _judged(link, recording, min(paces), min(efforts))


def _judged(link: Link, recording: Recording, ms_per_byte: float, effort: float) -> Link:
    if link.backend == "nccl":
        return replace(
            link, ms_per_byte=ms_per_byte, link_bound=len(recorded_hosts(recording)) > 1 or _capped(recording)
        )
    if effort > _LINK_BOUND * link.starvation:
        return replace(link, ms_per_byte=ms_per_byte, link_bound=True)
    return replace(link, effort=effort)


def _capped(recording: Recording) -> bool:
    return recording.trial.settings.get("network.bandwidth", "unlimited") != "unlimited"
