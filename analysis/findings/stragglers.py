"""Findings about ranks whose compute keeps the others waiting."""

from collections.abc import Iterator

import numpy as np

from stallscope.schema.report import Finding

from .. import wording
from ..attribution.verdict import culprit_of
from .finding import TimedEvidence, finding


def find(evidence: TimedEvidence) -> Iterator[Finding]:
    if evidence.notable("slow_rank", share=0.1):
        yield evidence.costing(_straggler(evidence))


def _straggler(evidence: TimedEvidence) -> Finding:
    budget = evidence.budget
    rank = culprit_of(evidence.trial, budget, "straggler").rank
    if rank is None:
        spread = float(np.ptp(budget.own["compute"], axis=0).mean())
        return finding(
            "uneven_work",
            f"Compute differs by {wording.ms(spread)} between ranks within a step, and no one rank is the slow one.",
            "If samples differ in size, give each rank the same amount: group by length, or pack sequences.",
            compute_spread_ms=spread,
        )
    position = budget.grid.ranks.tolist().index(rank)
    means = {
        name: budget.recorded[name].mean(axis=1)
        for name in ("forward", "backward", "optimizer")
        if name in budget.recorded
    }
    excess = {name: float(mean[position] - np.median(np.delete(mean, position))) for name, mean in means.items()}
    phase = max(excess, key=lambda name: excess[name])
    return finding(
        "slow_rank",
        f"Rank {rank} spends {wording.ms(excess[phase])} more than its peers in {phase}.",
        "Swap its device or node with another rank's. If the slowness stays with the rank, it is the code or the data.",
        excess_ms=excess,
    )
