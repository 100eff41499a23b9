"""The step that a pipeline's loaders and cores can keep up for ever. A short replay can beat it on queued batches."""

from collections import defaultdict
from statistics import fmean

from .replay import Pipeline


def sustained_ms(pipeline: Pipeline, warmup: int) -> float:
    """A lower bound on the mean step: no worker, disk or pool of cores can be busy for longer than the step."""
    busy: dict[tuple[str, int], float] = defaultdict(float)
    for index, rank in enumerate(pipeline.ranks):
        workers, steps, first = rank.workers, rank.steps[warmup:], sum(step.batches for step in rank.steps[:warmup])
        taken = sum(step.batches for step in steps)
        if not workers.number or not taken:
            continue
        batches, per_step = rank.batches[first : first + taken], taken / len(steps)
        cpu = fmean(batch.cpu for batch in batches) + workers.send
        waiting = fmean(batch.blocked + max(batch.disk, batch.disk_latency) for batch in batches)
        computing = fmean(step.forward + step.backward + step.optimizer for step in steps) * rank.threads
        busy["workers", index] = per_step * (cpu + waiting) / workers.number
        busy["disk", rank.disk] += per_step * fmean(batch.disk for batch in batches)
        busy["cores", rank.cores] += (per_step * (cpu + workers.receive) + computing) / pipeline.cores[rank.cores]
    return max(busy.values(), default=0)
