"""`loader.data: synthetic`: each loader reads its first batch and then replays it, through its usual iterator."""

import copy
import functools
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ..probes.loader_classes import for_each_loader_class
from .effects import EffectLog
from .loaders import NO_LOADER, after_construction, set_workers

_KEY = "loader.data"
BATCHES_OF_A_STREAM = 1000  # an epoch, for a dataset with no length


def keys(log: EffectLog) -> list[str]:
    return log.among(_KEY)


def install(log: EffectLog) -> None:
    if log.get(_KEY) == "real":
        log.applied(_KEY)
        return
    log.missed(_KEY, NO_LOADER, "real")
    replays: WeakKeyDictionary[Any, _Replay] = WeakKeyDictionary()

    # Private: the iterator's fetcher is the one place that reads the dataset and collates, for both kinds of dataset.
    def replaying(self: Any, get_iterator: Any) -> Any:
        if _KEY not in log:
            return get_iterator(self)
        set_workers(self, 0)
        iterator: Any = get_iterator(self)
        with log.guard(_KEY):
            replay = replays.setdefault(self, _Replay(iterator._pin_memory))
            iterator._dataset_fetcher = _Fetcher(log, iterator._dataset_fetcher, replay, _epoch_length(self))
        return iterator

    def follow(kind: Any) -> None:
        get_iterator = kind._get_iterator
        kind._get_iterator = functools.wraps(get_iterator)(lambda self: replaying(self, get_iterator))

    after_construction(lambda loader: set_workers(loader, 0))
    for_each_loader_class(follow)


def _epoch_length(loader: Any) -> float:
    if not isinstance(loader.dataset, IterableDataset):
        return float("inf")  # its sampler ends the epoch
    try:
        return len(loader)
    except Exception:  # the user's own __len__, which the script may never call
        return BATCHES_OF_A_STREAM


class _Replay:
    """Hands out one batch again and again, in new containers around the same tensors.

    Scripts pop keys from a batch and scale it in place. A tensor is copied again only after it has been written to.
    """

    def __init__(self, pinned: bool) -> None:
        self.ready = False
        self._pinned = pinned

    def keep(self, batch: Any) -> None:
        self._batch = copy.deepcopy(batch)
        self._renew()
        self.ready = True

    def _renew(self) -> None:
        copies: dict[int, Any] = {}
        with torch.inference_mode(False):  # an inference tensor counts no writes
            copy.deepcopy(self._batch, copies)
            tensors = {key: value for key, value in copies.items() if isinstance(value, torch.Tensor)}
            if self._pinned:
                tensors = {key: tensor.pin_memory() if tensor.is_cpu else tensor for key, tensor in tensors.items()}
        self._shared = tensors | {key: value for key, value in copies.items() if isinstance(value, np.ndarray)}
        self._versions = [(tensor, tensor._version) for tensor in tensors.values()]  # private: counts in-place writes

    def next(self) -> Any:
        if any(tensor._version != version for tensor, version in self._versions):
            self._renew()
        return copy.deepcopy(self._batch, dict(self._shared))


class _Fetcher:
    def __init__(self, log: EffectLog, real: Any, replay: _Replay, batches: float) -> None:
        self._log, self._real, self._replay, self._left = log, real, replay, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def fetch(self, index: Any) -> Any:
        if _KEY not in self._log:
            return self._real.fetch(index)
        if self._left <= 0:
            raise StopIteration
        self._left -= 1
        if self._replay.ready:
            return self._replay.next()
        batch = self._real.fetch(index)
        with self._log.guard(_KEY):
            self._replay.keep(batch)
            self._log.applied(_KEY)
        return batch
