"""`batch.per_rank` and `batch.global`."""

import functools
from collections import Counter
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler

# Private: `_next_index` is the one place where every loader's real batch size shows, whatever its sampler.
from torch.utils.data.dataloader import _BaseDataLoaderIter

from stallscope.settings.combine import Conflict, batch_per_rank

from .. import place
from .effects import EffectLog
from .loaders import NO_LOADER, after_construction


def keys(log: EffectLog) -> list[str]:
    return log.among("batch.per_rank", "batch.global")


def install(log: EffectLog) -> None:
    log.expect(keys(log), NO_LOADER)
    sizes = _Sizes(log)
    next_index = _BaseDataLoaderIter._next_index

    @functools.wraps(next_index)
    def _next_index(self: Any) -> Any:
        index = next_index(self)
        sizes.saw(len(index) if hasattr(index, "__len__") and getattr(index, "ndim", None) != 0 else 0)
        return index

    after_construction(sizes.resize)
    _BaseDataLoaderIter._next_index = _next_index  # type: ignore[method-assign]


class _Sizes:
    """Sets the size, and judges by the batches that come: a custom sampler may ignore its own `batch_size`."""

    def __init__(self, log: EffectLog) -> None:
        self._log = log
        self._key = keys(log)[0]
        self._wanted: int | None = None
        self._ranks = 1
        self._seen: Counter[int] = Counter()
        self._usual: int | None = None

    def resize(self, loader: Any) -> None:
        self._ranks = dist.get_world_size() if dist.is_initialized() else place.current().world_size
        with self._log.guard(self._key):
            try:
                self._wanted = batch_per_rank({key: self._log.get(key) for key in keys(self._log)}, self._ranks)
            except Conflict as conflict:
                for key in keys(self._log):
                    self._log.turn_off(key, str(conflict))
            if self._key in self._log and self._wanted:
                _set_size(loader, self._wanted)

    def saw(self, size: int) -> None:
        self._seen[size] += 1
        if self._usual is not None and (self._seen[size], size) <= (self._seen[self._usual], self._usual):
            return
        self._usual = size
        value = size * self._ranks if self._key == "batch.global" else size
        if size == self._wanted:
            self._log.applied(self._key, f"{size} on each rank" if self._key == "batch.global" else None)
        elif size:
            note = f"most batches held {size} samples: the batch sampler keeps its own size, or the data is too small"
            self._log.missed(self._key, note, value)
        else:
            self._log.missed(self._key, "the dataset makes its own batches: vary the script's flag with args.*")


def _set_size(loader: Any, size: int) -> None:
    if loader.batch_size is not None:
        vars(loader)["batch_size"] = size
    sampler = loader.batch_sampler
    if sampler is None and isinstance(loader.sampler, BatchSampler):
        sampler = loader.sampler
    while sampler is not None:  # Accelerate and Lightning wrap the script's batch sampler in their own
        if getattr(sampler, "split_batches", False):  # Accelerate then cuts each batch into one part for each rank
            size *= sampler.num_processes
        if isinstance(getattr(sampler, "__dict__", {}).get("batch_size"), int):
            sampler.batch_size = size
        sampler = getattr(sampler, "batch_sampler", None)
