"""The values of the loader's settings that are worth a replay, for a finding."""

import math
from collections.abc import Iterator

from stallscope.schema import Settings
from stallscope.schema.causes import INPUT_PARTS
from stallscope.schema.report import Finding

from ..findings import KINDS
from ..predict.model import StepModel
from .in_force import PERSISTENT, WORKERS, ranks_per_node, usable_cores

WORKERS_PER_CORE = 8  # workers that wait need no core
_MOST_WORKERS = 32
_USABLE_SHM = 0.7
_HIDDEN_BY_WORKERS = {"preprocess", "input_other"}  # parts of the budget
_FETCH = ("fetch_cpu", "fetch_storage", "fetch_blocked")


def is_about_workers(settings: Settings) -> bool:
    return bool(settings) and settings.keys() <= {WORKERS, PERSISTENT}


def worker_options(model: StepModel, finding: Finding) -> Iterator[Settings]:
    """None for a finding that has another remedy."""
    recording = model.recording
    if finding.settings and not is_about_workers(finding.settings):
        return
    now, proposed = recording.workers, finding.settings.get(WORKERS)
    counts = set() if proposed is None else {int(proposed)}
    if _HIDDEN_BY_WORKERS.intersection(KINDS[finding.kind].parts):
        counts |= {count for count in _more(model) if count > now}
    if now and (finding.kind == "batch_transfer" or min(counts, default=now) < now):
        counts |= {0, now // 2}
    restarts = recording.mean("epochs") > 0 and not recording.loader.get("persistent_workers")
    for count in sorted({min(count, _most(model)) for count in counts} - {now}):
        yield {WORKERS: count, PERSISTENT: True} if count and restarts else {WORKERS: count}
    if finding.settings.get(PERSISTENT):
        yield {PERSISTENT: True}


def _more(model: StepModel) -> set[int]:
    """Around the number that keeps up with the rest of the step, and the number of cores."""
    recording = model.recording
    waiting_ms = recording.budget.part_ms(*INPUT_PARTS)
    needed = recording.mean(*_FETCH) / max(model.recorded_ms - waiting_ms, 0.05 * model.recorded_ms)
    cores = max(1, usable_cores(recording.trial) // ranks_per_node(recording.trial))
    counts = {math.ceil(needed), math.ceil(needed) + 1, math.ceil(1.5 * needed) + 1}
    return counts | ({cores - 1, cores} if cores < needed + 1 else set())


def _most(model: StepModel) -> int:
    """Of workers: their queues must fit in /dev/shm, and an IterableDataset must be known to split its samples."""
    recording, trial = model.recording, model.recording.trial
    if recording.loader.get("iterable") and recording.workers < 2:
        return 1
    most = min(_MOST_WORKERS, WORKERS_PER_CORE * usable_cores(trial) // ranks_per_node(trial))
    queued = recording.batch_bytes * (recording.loader.get("prefetch_factor") or 2) * ranks_per_node(trial)
    if queued and (sizes := [size for machine in trial.machines if (size := machine.get("shm_bytes"))]):
        most = min(most, int(_USABLE_SHM * min(sizes) / queued))
    return max(most, recording.workers)
