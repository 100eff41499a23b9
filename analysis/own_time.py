"""What each rank spent on its own in each step, outside collectives, in parts that are finer than causes."""

import numpy as np

from .grid import NS_PER_MS, Grid
from .input_waits import split_waits
from .trial import Columns, Trial

CAUSE_OF_PART = {
    "compute": "compute",
    "loader_storage": "disk_io",
    "read": "disk_io",
    "checkpoint": "disk_io",
    "preprocess": "preprocess",
    "worker_start": "loader_overhead",
    "batch_transfer": "loader_overhead",
    "input_other": "input_other",
    "runq": "cpu_contention",
    "loader_runq": "cpu_contention",
    "comm_runq": "cpu_contention",
    "h2d": "h2d",
    "transfer": "network",
    "straggler": "straggler",
    "cuda_context": "cuda_context",
    "host": "host",
    "gc": "host",
    "blocked": "host",
}
_STORED_PARTS = ("read", "checkpoint", "runq", "h2d", "cuda_context", "host", "gc", "blocked")


def own_time_ms(trial: Trial, grid: Grid, steps_ms: dict[str, np.ndarray], batches: Columns) -> dict[str, np.ndarray]:
    """A rank x step array for each part that was measured."""
    parts = {part: steps_ms[part] for part in _STORED_PARTS if part in steps_ms}
    compute = [steps_ms[phase] for phase in ("forward", "backward") if phase in steps_ms]
    if "optimizer" in steps_ms:  # it runs after a step's last collective, so it delays the next step's
        compute.append(np.roll(steps_ms["optimizer"], 1, axis=1))
    if compute:
        parts["compute"] = np.sum(compute, axis=0)
    if "data" in steps_ms:
        parts.update(_input_parts(trial, grid, steps_ms["data"], batches))
    loaders = (loader for record in trial.ranks.values() for loader in record.get("loaders", []))
    if "blocked" in parts and any(loader.get("background_thread") for loader in loaders):
        trial.note("A background thread reads the loader, so all blocking between steps is taken as waiting for data.")
        parts["input_other"] = parts.get("input_other", 0) + parts.pop("blocked")
    if not all(record.get("cpu", {}).get("run_queue_seen", True) for record in trial.ranks.values()):
        parts = {part: values for part, values in parts.items() if not part.endswith("runq") or values.any()}
    return parts


def queued_share(own: dict[str, np.ndarray], grid: Grid) -> np.ndarray:
    """The share of its own running time that a rank waited for a core: in the step, or in the trial if that is more."""
    if "runq" not in own or "compute" not in own:
        return np.zeros(grid.shape, np.float32)
    runq, runnable = own["runq"], np.maximum(own["runq"] + own["compute"] + own.get("host", 0), 1e-6)
    return np.maximum(runq / runnable, (runq.sum(axis=1) / runnable.sum(axis=1))[:, None])


def _input_parts(trial: Trial, grid: Grid, data_ms: np.ndarray, batches: Columns) -> dict[str, np.ndarray]:
    if not len(batches["rank"]):
        nothing_to_split = ("preprocess", "worker_start") if trial.run["source"] != "import" else ()
        return {"input_other": data_ms, **{part: np.zeros_like(data_ms) for part in nothing_to_split}}
    prefetch = max((loader.get("prefetch_factor") or 1 for _, loader in trial.training_loaders()), default=2)
    cells = grid.cells(batches)
    waited_ms = grid.total(cells, batches["wait_ns"]) / NS_PER_MS
    # On a GPU only part of the host's wait is felt, and that part is split in the same proportions.
    felt = np.divide(data_ms, waited_ms, out=np.zeros(grid.shape), where=waited_ms > 0) / NS_PER_MS
    parts = {
        part: (grid.total(cells, values) * felt).astype(np.float32)
        for part, values in split_waits(batches, prefetch).items()
    }
    parts["input_other"] += np.where(waited_ms > 0, 0, data_ms)
    return parts
