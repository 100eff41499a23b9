"""What the nodes' samples say about a trial."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stallscope.schema.report import Memory

from .trial import StoredTrial


class Readings(NamedTuple):
    """Of one metric, host and name, in order of time."""

    time_ns: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class NodeUse:
    """Its methods give a figure for each host and name, in the metric's unit."""

    series: dict[str, dict[tuple[str, str], Readings]]  # by metric, then by host and name

    def growth(self, metric: str) -> dict[tuple[str, str], float]:
        return {key: float(values[-1] - values[0]) for key, (_, values) in self.series.get(metric, {}).items()}

    def peaks(self, metric: str) -> dict[tuple[str, str], float]:
        return {key: float(values.max()) for key, (_, values) in self.series.get(metric, {}).items()}

    def per_second(self, metric: str) -> dict[tuple[str, str], float]:
        spans = {key: int(times[-1] - times[0]) / 1e9 for key, (times, _) in self.series.get(metric, {}).items()}
        return {key: grown / spans[key] for key, grown in self.growth(metric).items() if spans[key] > 0}


def node_use(trial: StoredTrial) -> NodeUse:
    samples = trial.measures("samples")
    times, values = samples["time_ns"].to_numpy(), samples["value"].to_numpy()
    series: dict[str, dict[tuple[str, str], Readings]] = defaultdict(dict)
    for (metric, host, name), rows in samples.groupby(["metric", "host", "name"], observed=True).indices.items():
        series[metric][host, name] = Readings(times[rows], values[rows])
    return NodeUse(dict(series))


def _largest(trial: StoredTrial, name: str) -> int | None:
    gpus: list[Any] = [record.get("gpu", {}) for record in trial.ranks.values()]
    return max((gpu[name] for gpu in gpus if name in gpu), default=None)


def memory_use(trial: StoredTrial, use: NodeUse) -> Memory:
    """Peaks on the fullest node. PSS is over the ranks and their workers."""
    of_rank = {int(name): peak for (_, name), peak in use.peaks("pss_bytes").items()}
    of_host: dict[str, float] = defaultdict(float)
    for rank, record in trial.ranks.items():
        readings = [reading["pss_bytes"] for reading in record.get("memory", {}).values()]
        of_host[record.get("host", "")] += max([of_rank.get(rank, 0), *readings])
    return Memory(
        host_peak_bytes=max(of_host.values(), default=0) or None,
        shm_peak_bytes=max(use.peaks("shm_used_bytes").values(), default=None),
        swap_peak_bytes=max(use.peaks("swap_used_bytes").values(), default=None),
        **{f"gpu_{name}": _largest(trial, name) for name in ("context_bytes", "reserved_bytes", "pinned_bytes")},
    )
