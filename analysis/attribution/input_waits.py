"""Splits each wait for a batch by what its maker was doing."""

import numpy as np

from stallscope.schema.tables import NO_BATCH, OWN_PROCESS

from ..data.trial import Columns

FETCH_COLUMNS = {
    "preprocess": "fetch_cpu_ns",
    "loader_runq": "fetch_runq_ns",
    "loader_storage": "fetch_storage_ns",
    "input_other": "fetch_blocked_ns",
}
SAMPLER_COLUMNS = {"sampler_cpu_ns": "sampler", "sampler_blocked_ns": "sampler_blocked"}
SAMPLER_PARTS = tuple(SAMPLER_COLUMNS.values())
_IDLE_NS = 1_000_000  # a worker that paused for longer between two batches had caught up
_DEEPEST_QUEUE = 8


def split_waits(batches: Columns, prefetch: int) -> Columns:
    """Nanoseconds per row and part. A row's parts add up to its wait."""
    wait, worker = (batches["wait_ns"] + batches.get("background_ns", 0)).astype(float), batches["worker"]
    sampler_cpu, sampler_blocked = (batches.get(name, 0) for name in SAMPLER_COLUMNS)
    wait = np.maximum(wait - sampler_cpu - sampler_blocked, 0)
    span = sum((batches[column] for column in FETCH_COLUMNS.values()), np.zeros(len(wait), np.int64))
    begins = batches["fetch_start_ns"] - batches["start_ns"]  # from when the rank asked
    from_worker = worker > OWN_PROCESS

    starting = np.where(from_worker & batches["first"], np.clip(begins, 0, wait), 0)
    starting = np.where(worker == NO_BATCH, wait, starting)
    moving = np.where(from_worker, wait - np.clip(begins + span, 0, wait), 0)
    making = wait - starting - moving

    work = _work_since_falling_behind(batches, span, prefetch) if from_worker.any() else batches
    all_work = np.maximum(sum(work[column] for column in FETCH_COLUMNS.values()), 1)
    parts = {part: making * (work[column] / all_work) for part, column in FETCH_COLUMNS.items()}

    # Starting workers and moving batches also need a core, in the rank and in the worker.
    overhead = starting + moving
    runnable = np.maximum(work["fetch_cpu_ns"] + work["fetch_runq_ns"], 1)
    starved = np.maximum(batches["wait_runq_ns"], overhead * (work["fetch_runq_ns"] / runnable) * from_worker)
    starved_share = np.minimum(starved / np.maximum(overhead, 1), 1)
    parts["loader_runq"] += overhead * starved_share
    parts["worker_start"] = starting * (1 - starved_share)
    parts["batch_transfer"] = moving * (1 - starved_share)
    if "sampler_cpu_ns" in batches:
        parts |= {part: batches[column] for column, part in SAMPLER_COLUMNS.items()}
    return parts


def _work_since_falling_behind(batches: Columns, span: np.ndarray, prefetch: int) -> Columns:
    """A batch is asked of its worker `prefetch` batches ahead, so any of those made without a pause delays it."""
    maker = (batches["rank"].astype(np.int64) << 32) + (batches["loader"].astype(np.int64) << 16) + batches["worker"]
    order = np.argsort(maker, kind="stable")
    maker, start, span = maker[order], batches["fetch_start_ns"][order], span[order]
    unbroken = np.zeros(len(order), bool)
    pause = start[1:] - start[:-1] - span[:-1]
    unbroken[1:] = (maker[1:] == maker[:-1]) & (pause < _IDLE_NS + span[1:] // 10)
    unbroken &= batches["worker"][order] > OWN_PROCESS

    index = np.arange(len(order))
    streak_start = np.maximum.accumulate(np.where(unbroken, 0, index))
    window_start = np.maximum(streak_start, index + 1 - min(prefetch, _DEEPEST_QUEUE))
    work = {}
    for column in FETCH_COLUMNS.values():
        running = np.concatenate(([0], np.cumsum(batches[column][order])))
        work[column] = np.empty(len(order))
        work[column][order] = running[1:] - running[window_start]
    return work
