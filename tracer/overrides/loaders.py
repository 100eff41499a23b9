"""The settings of DataLoaders' workers and pinning.

They are written into a loader once its own constructor has run, which covers subclasses and the loaders that
Lightning and Accelerate rebuild, and again as it is iterated, in case the script has changed them since.
"""

import functools
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from stallscope.settings.combine import WORKER_KEYS

from ..probes.loader_classes import for_each_loader_class
from .effects import EffectLog

NO_LOADER = "the script iterated over no DataLoader"


def keys(log: EffectLog) -> list[str]:
    return log.among("loader.num_workers", *WORKER_KEYS, "memory.pin")


def after_construction(adjust: Callable[[Any], None]) -> None:
    def patch(kind: Any) -> None:
        construct = kind.__init__

        @functools.wraps(construct)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            construct(self, *args, **kwargs)
            if get_worker_info() is None:  # a loader inside a worker's dataset is not the script's input
                adjust(self)

        kind.__init__ = __init__

    for_each_loader_class(patch)


def set_workers(loader: Any, workers: int) -> None:
    """Changes the number of workers, with the options that torch accepts only for some numbers."""
    options = vars(loader)  # DataLoader.__setattr__ refuses some of these once the loader is built
    if workers:
        options.update(num_workers=workers, prefetch_factor=loader.prefetch_factor or 2)
    else:
        options.update(num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0)
        loader.multiprocessing_context = None


def install(log: EffectLog) -> None:
    log.expect(keys(log), NO_LOADER)
    with_workers = False

    def adjust(loader: Any) -> None:
        with log.guard(*keys(log)):
            _adjust_workers(log, loader)

    def opening(self: Any, iterate: Callable[[Any], Any]) -> Any:
        nonlocal with_workers
        if get_worker_info() is not None:
            return iterate(self)
        adjust(self)
        with log.guard(*keys(log)):
            with_workers = with_workers or self.num_workers > 0
            _record_workers(log, self, with_workers)
            _pin(log, self)
        if "memory.sharing_strategy" not in log or not self.num_workers:
            return iterate(self)
        own_init = self.worker_init_fn  # only borrowed: Lightning adds its seeding where it finds none
        vars(self)["worker_init_fn"] = _SharingInit(log.get("memory.sharing_strategy"), own_init)
        try:
            return iterate(self)
        finally:
            vars(self)["worker_init_fn"] = own_init

    def follow(kind: Any) -> None:
        iterate = kind.__iter__
        kind.__iter__ = functools.wraps(iterate)(lambda self: opening(self, iterate))

    after_construction(adjust)
    for_each_loader_class(follow)


def _adjust_workers(log: EffectLog, loader: Any) -> None:
    if log.get("loader.data") == "synthetic":
        set_workers(loader, 0)
    elif "loader.num_workers" in log:
        set_workers(loader, log.get("loader.num_workers"))
    if not loader.num_workers:
        return
    for option in ("prefetch_factor", "persistent_workers"):
        vars(loader)[option] = log.get(f"loader.{option}", getattr(loader, option))
    if "loader.start_method" in log:
        loader.multiprocessing_context = multiprocessing.get_context(log.get("loader.start_method"))
    if "memory.sharing_strategy" in log:
        torch.multiprocessing.set_sharing_strategy(log.get("memory.sharing_strategy"))


def _record_workers(log: EffectLog, loader: Any, with_workers: bool) -> None:
    if loader.num_workers != log.get("loader.num_workers"):
        log.missed("loader.num_workers", "synthetic data needs no workers", loader.num_workers)
    elif loader.num_workers > 1 and isinstance(loader.dataset, IterableDataset):
        log.applied("loader.num_workers", "each worker repeats an IterableDataset unless it shards itself")
    else:
        log.applied("loader.num_workers")
    for key in WORKER_KEYS:
        if with_workers:
            log.applied(key)
        else:
            log.missed(key, "no loader has workers")


def _pin(log: EffectLog, loader: Any) -> None:
    if "memory.pin" not in log:
        return
    if torch.accelerator.is_available():
        vars(loader)["pin_memory"] = log.get("memory.pin")
        log.applied("memory.pin")
    else:
        log.missed("memory.pin", "there is no GPU to pin memory for", False)


@dataclass
class _SharingInit:
    """The sender of a tensor chooses how it is shared, and a spawned worker does not inherit the choice."""

    strategy: str
    own_init: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        if self.own_init is not None:
            self.own_init(worker)
        torch.multiprocessing.set_sharing_strategy(self.strategy)
