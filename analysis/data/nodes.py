"""What the nodes' samples say about a trial."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from stallscope.schema.report import Memory

from .trial import StoredTrial

Series = list[tuple[int, float]]


@dataclass(frozen=True)
class NodeUse:
    series: dict[str, dict[tuple[str, str], Series]]  # by metric, then by host and name

    def growth(self, metric: str) -> dict[tuple[str, str], float]:
        return {key: points[-1][1] - points[0][1] for key, points in self.series.get(metric, {}).items()}

    def peaks(self, metric: str) -> dict[tuple[str, str], float]:
        return {key: max(value for _, value in points) for key, points in self.series.get(metric, {}).items()}

    def per_second(self, metric: str) -> dict[tuple[str, str], float]:
        spans = {key: (points[-1][0] - points[0][0]) / 1e9 for key, points in self.series.get(metric, {}).items()}
        return {key: grown / spans[key] for key, grown in self.growth(metric).items() if spans[key] > 0}


def node_use(trial: StoredTrial) -> NodeUse:
    series: dict[str, dict[tuple[str, str], Series]] = defaultdict(lambda: defaultdict(list))
    samples = trial.table("samples", ["host", "time_ns", "metric", "name", "value"])
    for host, at, metric, name, value in zip(*(column.to_pylist() for column in samples.columns), strict=True):
        series[metric][host, name].append((at, value))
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
