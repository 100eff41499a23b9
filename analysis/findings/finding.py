"""What a finding is, which kinds there are, and what the rules may look at."""

from dataclasses import dataclass
from typing import Any, TypedDict

from stallscope.schema import Settings

from ..attribution.budget import Budget
from ..attribution.own_time import CAUSE_OF_PART
from ..attribution.verdict import culprit_of
from ..data.nodes import NodeUse
from ..data.trial import StoredTrial

KINDS = {
    "slow_storage": "Reading samples waits for storage.",
    "page_faults": "Memory-mapped data is not in the page cache.",
    "checkpoint_writes": "The loop waits for files to be written.",
    "heavy_preprocessing": "Making batches takes more CPU time than the workers can hide.",
    "slow_sampler": "Choosing each batch's indices takes time, which workers cannot hide.",
    "worker_restarts": "Loader workers start again in every epoch.",
    "batch_transfer": "Moving finished batches from the workers to the rank is slow.",
    "input_wait": "The loader blocks on something that is not a disk.",
    "cpu_quota": "A CPU quota holds the job back.",
    "narrow_affinity": "The job is confined to fewer cores than it needs.",
    "too_many_threads": "The ranks' threads outnumber the cores.",
    "too_few_cores": "Ranks and loader workers outnumber the cores.",
    "busy_neighbours": "Something outside the ranks and workers takes the cores.",
    "slow_link": "Collectives are limited by bandwidth.",
    "repeated_reductions": "Gradients are reduced several times in one step.",
    "small_collectives": "Many small collectives are limited by latency.",
    "slow_rank": "One rank computes more slowly than the others.",
    "uneven_work": "Ranks take turns at being the slowest.",
    "garbage_collection": "Python's garbage collector pauses the loop.",
    "blocking_call": "Something in the loop blocks, such as a logger.",
    "blocked_in_model": "Something inside the model's calls blocks, and counts as compute.",
    "python_overhead": "Python between the passes takes time.",
    "rare_stalls": "A few long steps weigh on the mean.",
    "memory_growth": "Loader workers' memory grows.",
    "shm_nearly_full": "`/dev/shm` is close to full.",
    "swapping": "The node swapped during the trial.",
    "unsharded_loader": "Ranks train on the same data.",
    "constant_sampler_epoch": "Every epoch has the same order.",
    "exposed_copies": "The GPU waits for copies from the host.",
    "pageable_non_blocking": "Non-blocking copies are made from pageable memory.",
    "sync_after_copy": "A sync comes right after a non-blocking copy.",
    "host_syncs": "The host waits for the GPU many times a step.",
    "host_paced_compute": "The GPU keeps up with the launches, so part of `compute` may be idle time.",
    "driver_allocations": "The allocator calls the driver during steps.",
    "kernel_loading": "Kernels are loaded during steps.",
    "slow_cuda_start": "CUDA is slow to start, or compiles PTX.",
    "stray_contexts": "Ranks have contexts on GPUs that they do not train on.",
    "worker_contexts": "Loader workers have CUDA contexts.",
    "shared_gpu": "A rank shares its GPU with another rank or process.",
    "context_memory": "A context holds much GPU memory, or is not needed.",
    "pinned_memory": "Pinned memory threatens the host.",
    "nccl_over_tcp": "NCCL uses TCP sockets.",
    "setting_without_effect": "A setting reached nothing.",
}
_NOTABLE_SHARE = 0.03


class Finding(TypedDict):
    kind: str
    cause: str | None
    at_stake_ms: float | None  # per step; None where it is not about time
    rank: int | None
    host: str | None
    summary: str
    evidence: dict[str, Any]
    next_step: str
    settings: Settings  # that would try the next step, where there are any


def finding(kind: str, summary: str, next_step: str, settings: Settings | None = None, /, **evidence: Any) -> Finding:
    assert kind in KINDS, kind
    return Finding(
        kind=kind,
        cause=None,
        at_stake_ms=None,
        rank=None,
        host=None,
        summary=summary,
        evidence=evidence,
        next_step=next_step,
        settings=settings or {},
    )


@dataclass(frozen=True)
class Evidence:
    trial: StoredTrial
    nodes: NodeUse
    maybe_budget: Budget | None
    traffic: dict[str, Any] | None
    gpu: dict[str, Any] | None = None

    def timed(self) -> "TimedEvidence | None":
        if self.maybe_budget is None or any(record.get("unsupported") for record in self.trial.ranks.values()):
            return None
        return TimedEvidence(self.trial, self.nodes, self.maybe_budget, self.traffic, self.gpu)


@dataclass(frozen=True)
class TimedEvidence:
    trial: StoredTrial
    nodes: NodeUse
    budget: Budget
    traffic: dict[str, Any] | None
    gpu: dict[str, Any] | None = None

    def notable(self, *parts: str, share: float = _NOTABLE_SHARE) -> bool:
        return self.budget.part_ms(*parts) >= share * self.budget.step_ms > 0

    def costing(self, found: Finding, *parts: str) -> Finding:
        """Put these parts of the budget at stake, and name whose they are."""
        found["cause"], found["at_stake_ms"] = CAUSE_OF_PART[parts[0]], self.budget.part_ms(*parts)
        found["rank"], found["host"] = culprit_of(self.trial, self.budget, *parts)
        return found

    @property
    def workers(self) -> int:
        """Per rank, in its busiest training loader."""
        return max((loader.get("num_workers") or 0 for _, loader in self.trial.training_loaders()), default=0)
