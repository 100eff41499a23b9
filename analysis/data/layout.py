"""How a trial's job is spread over its ranks: its parallel styles, process groups and pipeline stages."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from stallscope.schema.parallel import Group, Pipeline, ShardedModel

from .trial import StoredTrial


@dataclass(frozen=True)
class Layout:
    trial: StoredTrial

    @cached_property
    def styles(self) -> set[str]:
        return {style for record in self.trial.ranks.values() for style in record.get("styles", [])}

    @cached_property
    def groups(self) -> dict[str, Group]:
        """By the process group's name in the collectives table."""
        return {name: group for record in self.trial.ranks.values() for name, group in record.get("groups", {}).items()}

    @cached_property
    def pipelines(self) -> dict[int, Pipeline]:
        """By rank."""
        return {rank: pipeline for rank, record in self.trial.ranks.items() if (pipeline := record.get("pipeline"))}

    @property
    def sharded_models(self) -> list[ShardedModel]:
        return [model for record in self.trial.ranks.values() for model in record.get("sharded_models", [])]

    def group_of(self, stored: str) -> Group | None:
        """The process group of a row of the collectives table, in which a send's group also names its two ends."""
        return self.groups.get(stored) or self.groups.get(stored.rpartition(":")[0])

    def label(self, stored: str) -> str:
        """What the script's mesh calls a group. The groups along one of its dimensions share a label."""
        group = self.group_of(stored)
        if group is None:
            return (stored.rpartition(":")[0] or stored or "unnamed").replace("/", "_")
        size = len(group["ranks"])
        unnamed = "world" if size == self.trial.world_size else f"{size} ranks"
        return (group.get("name") or group.get("role") or unnamed).replace("/", "_")

    def hosts_of(self, group: Group) -> set[str]:
        return {host for rank in group["ranks"] if (host := self.trial.ranks.get(rank, {}).get("host"))}

    @cached_property
    def sample_weights(self) -> dict[int, float]:
        """For the ranks that do not have samples of their own: the share of their samples that counts for the job.

        The ranks of a tensor-parallel group see the same samples, and so does each stage of a pipeline.
        """
        weights: dict[int, float] = defaultdict(lambda: 1.0)
        for group in self.groups.values():
            if group.get("role") == "tensor":
                weights |= dict.fromkeys(group["ranks"], 1 / len(group["ranks"]))
        for rank, pipeline in self.pipelines.items():
            weights[rank] *= 0 in pipeline["stages"]
        return dict(weights)

    @property
    def replicas(self) -> int:
        """How many different batches the job trains on in a step."""
        return round(sum(self.sample_weights.get(rank, 1) for rank in self.trial.ranks))
