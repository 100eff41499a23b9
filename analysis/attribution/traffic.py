"""What a step sends, and the bus bandwidth that it achieves."""

import numpy as np

from stallscope.schema.report import CollectiveTraffic, Traffic

from ..data.trial import StoredTrial
from .budget import Budget

# Bytes that each rank's link carries per byte of payload, in units of (n - 1) / n.
_BUS_FACTOR = {"gradients": 2, "all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}


def traffic(trial: StoredTrial, budget: Budget) -> Traffic | None:
    """Per step and rank, along the critical path. None where there were no collectives."""
    rows, steps = budget.collectives, len(budget.lengths)
    if budget.last is None or not len(rows.rank):
        return None
    on_path = rows.rank == budget.last[rows.step]
    transfer_ms = rows.transfer_ms
    kinds = {}
    for code in np.unique(rows.kind[on_path]):
        chosen, kind = on_path & (rows.kind == code), str(rows.kinds[code])
        size = np.maximum(rows.group_size[chosen], 1)
        factor = _BUS_FACTOR[kind] * (size - 1) / size if kind in _BUS_FACTOR else 1
        kinds[kind] = CollectiveTraffic(
            count=float(chosen.sum() / steps),
            payload_bytes=float(rows.payload_bytes[chosen].sum() / steps),
            bus_bytes=float((rows.payload_bytes[chosen] * factor).sum() / steps),
            transfer_ms=float(transfer_ms[chosen].sum() / steps),
        )
    if not kinds:
        return None
    heaviest = max(kinds, key=lambda kind: kinds[kind].bus_bytes)
    return Traffic(
        backend=next((record.get("backend") for record in trial.ranks.values()), None),
        collectives_per_step=sum(kind.count for kind in kinds.values()),
        payload_bytes_per_step=sum(kind.payload_bytes for kind in kinds.values()),
        exposed_ms=float(budget.recorded["comm"].mean()),
        transfer_ms=budget.part_ms("transfer") if budget.complete else None,
        bus_bits_per_s=_bus_bits_per_s(trial, budget, heaviest, kinds[heaviest]) if budget.complete else None,
        kinds=kinds,
    )


def _bus_bits_per_s(trial: StoredTrial, budget: Budget, kind: str, totals: CollectiveTraffic) -> float | None:
    """The least bandwidth that explains when the traffic was done. It is exact where the link is the limit."""
    if not totals.bus_bytes or totals.transfer_ms <= 0:
        return None
    tails = [(1.0, 0.0)]  # a share of the bytes, and for how long it could travel hidden behind backward
    if kind == "gradients" and "backward" in budget.recorded:
        backward_ms = float(budget.recorded["backward"].mean())
        tails = [(share, (1 - ready) * backward_ms) for share, ready in _bucket_tails(trial)] or [(1.0, backward_ms)]
    elif trial.run["source"] == "import":
        return None  # the trace's exposed time leaves out what was overlapped
    return max(8e3 * share * totals.bus_bytes / (totals.transfer_ms + hidden_ms) for share, hidden_ms in tails)


def _bucket_tails(trial: StoredTrial) -> list[tuple[float, float]]:
    """For each bucket: the share of bytes in it and the later ones, and the fraction of backward when it is ready."""
    models = trial.models
    if len(models) != 1 or not models[0].get("gradients_ready") or not models[0].get("bucket_bytes"):
        return []
    times, shares = np.array(models[0]["gradients_ready"]).T
    ends = np.cumsum(models[0]["bucket_bytes"]) / sum(models[0]["bucket_bytes"])
    ready = times[np.minimum(np.searchsorted(shares, ends - 1e-3), len(times) - 1)]
    return list(zip((1 - np.concatenate(([0], ends[:-1]))).tolist(), ready.tolist(), strict=True))
