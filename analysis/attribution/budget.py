"""A trial's mean step, split into causes that add up to it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stallscope.schema.causes import CAUSE_OF_PART, CAUSES, parts_of  # noqa: F401
from stallscope.schema.tables import STEPS

from ..data.trial import Columns, StoredTrial
from . import critical_path
from .collectives import Matched, match
from .grid import NS_PER_MS, Grid, measured_grid
from .own_time import own_time_ms, queued_share
from .storage_check import without_false_storage

_STEP_COLUMNS = [column.name for column in STEPS if column.name != "start_ns"]
_COLLECTIVE_COLUMNS = ["rank", "step", "group", "seq", "kind", "group_size", "payload_bytes"]
_COLLECTIVE_COLUMNS += ["lead_ns", "exposed_ns", "runq_ns", "duration_ns"]


@dataclass(frozen=True)
class Budget:
    """Arrays of two dimensions are rank x step, and those of one are per step. Times are in milliseconds."""

    grid: Grid
    complete: bool  # no rank is missing
    recorded: dict[str, np.ndarray]  # the steps table; times by their names without `_ns`
    own: dict[str, np.ndarray]  # by part
    batches: Columns
    collectives: Matched
    last: np.ndarray | None  # the position of the rank that the others waited for; None if ranks never wait
    parts: dict[str, np.ndarray]
    lengths: np.ndarray

    @property
    def step_ms(self) -> float:
        return float(self.lengths.mean())

    @cached_property
    def per_step(self) -> np.ndarray:
        """Step x cause, in the order of CAUSES. A cause that was not measured is NaN."""
        table = np.full((len(self.lengths), len(CAUSES)), np.nan)
        for column, cause in enumerate(CAUSES):
            if parts := [values for part, values in self.parts.items() if CAUSE_OF_PART[part] == cause]:
                table[:, column] = np.sum(parts, axis=0)
        table[:, CAUSES.index("unexplained")] = self.lengths - np.nansum(table, axis=1)
        return table

    @cached_property
    def causes_ms(self) -> dict[str, float | None]:
        means = self.per_step.mean(axis=0)
        return {cause: None if np.isnan(mean) else float(mean) for cause, mean in zip(CAUSES, means, strict=True)}

    def part_ms(self, *parts: str) -> float:
        return sum(float(self.parts[part].mean()) for part in parts if part in self.parts)

    @cached_property
    def model_blocked_ms(self) -> float:
        """Of `compute` and `straggler`: what the awaited rank spent blocked inside the model's calls."""
        if (blocked := self.recorded.get("model_blocked")) is None:
            return 0.0
        return float((blocked if self.last is None else blocked[self.last, np.arange(len(self.last))]).mean())

    def own_ms(self, *parts: str) -> np.ndarray:
        """Each rank's own mean time in these parts."""
        means = (self.own[part].mean(axis=1, dtype=float) for part in parts if part in self.own)
        return sum(means, np.zeros(len(self.grid.ranks)))


def budget_of(trial: StoredTrial) -> Budget | None:
    """None where the trial has no measured step."""
    steps = trial.columns("steps", _STEP_COLUMNS)
    if "step_ns" not in steps or (grid := measured_grid(steps)) is None:
        return None
    recorded = _laid_out(steps, grid)
    del steps
    batches = without_false_storage(trial, trial.columns("batches"))
    own = own_time_ms(trial, grid, recorded, batches)
    collectives = match(trial.columns("collectives", _COLLECTIVE_COLUMNS), grid, queued_share(own, grid))

    nothing = np.zeros(grid.shape, np.float32)
    comm, validation = recorded.get("comm", nothing), recorded.get("validation", nothing)
    total = recorded["step"] + validation
    lengths = total.mean(axis=0, dtype=float)
    if comm.any():
        last = critical_path.last_ranks(comm)
        optimizer = recorded.get("optimizer", nothing)
        parts = critical_path.charge(own, comm, total + np.roll(optimizer, 1, axis=1) - optimizer, last, collectives)
        lengths -= validation[last, np.arange(len(last))]  # ranks that do not validate wait for the one that does
    else:
        last = None
        parts = {part: values.mean(axis=0, dtype=float) for part, values in own.items()}
        if "comm" in recorded:
            parts.update(transfer=np.zeros_like(lengths), straggler=np.zeros_like(lengths))
        lengths -= validation.mean(axis=0, dtype=float)
    trial.note_missing_files("ranks", grid.ranks.tolist())
    trial.note_missing_files("collectives", grid.ranks[comm.any(axis=1)].tolist())
    if len(batches["rank"]):
        trial.note_missing_files("batches", grid.ranks[recorded.get("data", nothing).any(axis=1)].tolist())
    complete = not trial.note_missing(grid.ranks.tolist())
    if not complete and len(grid.ranks) == 1:
        parts.pop("straggler", None)
    return Budget(grid, complete, recorded, own, batches, collectives, last, parts, lengths)


def _laid_out(steps: Columns, grid: Grid) -> dict[str, np.ndarray]:
    cells = grid.cells(steps)
    rows = np.zeros(len(grid.ranks) * len(grid.steps) + 1, np.int64)
    rows[cells] = np.arange(len(cells))  # rows outside the grid land in the spare last slot
    rows = rows[:-1].reshape(grid.shape)
    return {
        name.removesuffix("_ns"): (values[rows] / NS_PER_MS).astype(np.float32) if name[-3:] == "_ns" else values[rows]
        for name, values in steps.items()
        if name not in ("rank", "step", "warmup")
    }
