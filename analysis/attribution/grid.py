"""Lays a trial's rows out as rank x step arrays, over the measured steps that all ranks have."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..data.trial import Columns

NS_PER_MS = 1e6


@dataclass(frozen=True)
class Grid:
    ranks: np.ndarray
    steps: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ranks), len(self.steps)

    @cached_property
    def _positions(self) -> tuple[np.ndarray, np.ndarray]:
        return _position_table(self.ranks), _position_table(self.steps)

    def cells(self, rows: Columns) -> np.ndarray:
        """Each row's index into the flattened grid, or -1 for a row outside it."""
        of_rank, of_step = self._positions
        rank, step = of_rank.take(rows["rank"] + 1, mode="clip"), of_step.take(rows["step"] + 1, mode="clip")
        return np.where((rank < 0) | (step < 0), -1, rank * len(self.steps) + step)

    def total(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The sum of the values in each cell."""
        count = len(self.ranks) * len(self.steps)
        return np.bincount(cells + 1, values, minlength=count + 1)[1:].reshape(self.shape).astype(float, copy=False)


def _position_table(values: np.ndarray) -> np.ndarray:
    table = np.full(values.max() + 3, -1)
    table[values + 1] = np.arange(len(values))
    return table


def measured_grid(steps: Columns) -> Grid | None:
    measured = ~steps["warmup"] if "warmup" in steps else np.ones(len(steps["step"]), bool)
    ranks = np.flatnonzero(np.bincount(steps["rank"][measured]))
    common = np.flatnonzero(np.bincount(steps["step"][measured]) == len(ranks))
    return Grid(ranks, common) if len(common) else None
