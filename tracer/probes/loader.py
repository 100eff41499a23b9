"""Times DataLoaders, and notes how each is set up."""

import hashlib
import multiprocessing
from time import perf_counter_ns, thread_time_ns
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch.utils.data import IterableDataset, dataloader

from stallscope.schema.facts import Loader

from ..recording.validation import Source
from .fetches import DROPPED, OPENED, Fetches
from .guard import RAISED, Guard, call_site
from .loader_classes import for_each_loader_class, workers_iterator
from .tensors import tensors_in
from .waits import WATCHED_STEP_NS
from .worker import Stamped, WorkerStart

_FINGERPRINT_ELEMENTS = 4096
_SOURCE = "_stallscope_source"  # an attribute of each iterator


class LoaderProbe:
    """The iterator classes are private; torch offers no other place to see a batch being waited for."""

    def __init__(self, guard: Guard, fetches: Fetches) -> None:
        self.guard = guard
        self._fetches = fetches
        self._sites: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self._by_loader: WeakKeyDictionary[Any, Source] = WeakKeyDictionary()
        self._by_place: dict[str, Source] = {}
        self._unstamps: WeakSet[type] = WeakSet()

    def install(self) -> None:
        guard, base = self.guard, dataloader._BaseDataLoaderIter
        guard.patch(base, "__init__", self._making_iterator, lambda token, result: None)
        guard.patch(base, "__next__", self._fetching, self._fetched)
        base._next_index = self._timing_sampler(base._next_index)  # type: ignore[method-assign]
        for_each_loader_class(guard.protect(self._follow))

    def _follow(self, loader: type) -> None:
        workers = workers_iterator(loader)
        self._unstamps.add(workers)
        workers._process_data = self._unstamping(workers._process_data)
        self.guard.patch(loader, "__init__", self._constructing, lambda token, result: None)
        self.guard.patch(loader, "__iter__", self._opening, self._opened)
        self.guard.patch(workers, "__init__", self._starting_workers, self._started_workers)
        self.guard.patch(workers, "__del__", self._dropping, self._dropped)

    def _making_iterator(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A subclass may make its iterator without DataLoader's `__iter__`. Its waits are timed all the same."""
        setattr(args[0], _SOURCE, self._source(args[1] if len(args) > 1 else kwargs["loader"]))

    def _constructing(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if type(args[0]).__hash__ is not None:
            self._sites[args[0]] = call_site()

    def _source(self, loader: Any) -> Source:
        """Loaders that one line builds again and again, as for every epoch, are one source."""
        if (source := self._by_loader.get(loader)) is None:
            facts: Loader = {"site": self._sites.get(loader), **_facts(loader)}
            if (source := self._by_place.get(str(facts))) is None or source in self._by_loader.values():
                place = str(facts)
                source = self._by_place[place] = self._fetches.new_source({**facts, "epochs": 0})
            self._by_loader[loader] = source
        return source

    def _opening(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source = self._source(args[0])
        source.facts["epochs"] += 1
        if (epoch := getattr(_innermost_sampler(args[0]), "epoch", None)) is not None:
            first = source.facts.setdefault("first_sampler_epoch", int(epoch))
            source.facts["sampler_epoch_changed"] = source.facts.get("sampler_epoch_changed") or bool(epoch != first)
        return source, args[0], self._fetches.begin(source, opening=True)

    def _opened(self, opening: Any, iterator: Any) -> None:
        source, loader, token = opening
        if isinstance(iterator, dataloader._BaseDataLoaderIter):
            setattr(iterator, _SOURCE, source)
            if source.facts["epochs"] == 1:  # an override may have changed the loader as it was opened
                source.facts.update(_facts(loader))
        if token is not None:
            self._fetches.end(token, OPENED)

    def _starting_workers(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if type(args[0]) not in self._unstamps:  # a subclass may not take stamps off
            return None
        loader = args[1]
        own = loader.worker_init_fn
        loader.worker_init_fn = WorkerStart(own)
        return loader, own

    def _started_workers(self, token: Any, result: Any) -> None:
        loader, loader.worker_init_fn = token

    def _unstamping(self, process_data: Any) -> Any:
        def unstamp(iterator: Any, data: Any, *args: Any) -> Any:  # not guarded: the script must get its batch
            if type(data) is Stamped:
                if source := getattr(iterator, _SOURCE, None):
                    source.made_by = data.made_by
                    if data.facts:
                        workers = self.guard.session.record.setdefault("observed", {}).setdefault("workers", {})
                        workers.setdefault(str(source.index), {}).update(data.facts)
                data = data.batch
            return process_data(iterator, data, *args)

        return unstamp

    def _timing_sampler(self, next_index: Any) -> Any:
        """The sampler runs in the rank. After a very short step, it is timed only as an epoch opens."""
        session = self.guard.session

        def timed(iterator: Any) -> Any:  # not guarded, since that would cost as much as a usual sampler
            if 0 < session.last_step_ns < WATCHED_STEP_NS and getattr(iterator, "_num_yielded", 0) > 0:
                return next_index(iterator)
            source = getattr(iterator, _SOURCE, None)
            start, cpu = perf_counter_ns(), thread_time_ns()
            try:
                return next_index(iterator)
            finally:
                if source is not None:
                    source.sampler_cpu_ns += thread_time_ns() - cpu
                    source.sampler_ns += perf_counter_ns() - start

        return timed

    def _fetching(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source = getattr(args[0], _SOURCE, None)
        if source is None:
            return None
        source.made_by, source.sampler_ns, source.sampler_cpu_ns = None, 0, 0
        return self._fetches.begin(source)

    def _fetched(self, token: Any, batch: Any) -> None:
        source = token[0]
        self._fetches.end(token, batch)
        if "fingerprint" not in source.facts and batch is not RAISED:
            source.facts["fingerprint"] = _fingerprint(batch)

    def _dropping(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Leaving a loop early stops the workers when the iterator is dropped."""
        session, iterator = self.guard.session, args[0]
        source = getattr(iterator, _SOURCE, None)
        if source is None or session.stopping or getattr(iterator, "_shutdown", True):
            return None
        return self._fetches.begin(source)

    def _dropped(self, token: Any, result: Any) -> None:
        self._fetches.end(token, DROPPED)


def _innermost_sampler(loader: Any) -> Any:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while not hasattr(sampler, "num_replicas"):
        inner = getattr(sampler, "batch_sampler", None)
        inner = getattr(sampler, "sampler", None) if inner is None else inner
        if inner is None:
            break
        sampler = inner
    return sampler


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # the user's own __len__, which the script may never call
        return None


def _facts(loader: Any) -> Loader:
    iterable = isinstance(loader.dataset, IterableDataset)
    sampler = _innermost_sampler(loader)
    context = loader.multiprocessing_context or multiprocessing
    default_method = multiprocessing.get_all_start_methods()[0]
    stated = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return {
        "kind": "DataLoader",
        "dataset": type(loader.dataset).__name__,
        "iterable": iterable,
        "dataset_size": _length(loader.dataset),
        "batches_per_epoch": None if iterable else _length(loader),  # `len` changes an iterable's loader
        "batch_size": stated and int(stated),
        "num_workers": int(loader.num_workers),
        "prefetch_factor": loader.prefetch_factor and int(loader.prefetch_factor),
        "persistent_workers": bool(loader.persistent_workers),
        "pin_memory": bool(loader.pin_memory),
        "start_method": (context.get_start_method(allow_none=True) or default_method) if loader.num_workers else None,
        "sampler": type(sampler).__name__,
        "shards": getattr(sampler, "num_replicas", None) or getattr(loader.batch_sampler, "num_processes", None),
        "shuffle": bool(getattr(sampler, "shuffle", False)),
    }


def _fingerprint(batch: Any) -> str | None:
    """A digest of part of the first batch. Ranks with equal digests train on the same data."""
    tensors = [each for each in tensors_in(batch) if each.is_cpu and not each.is_sparse and not each.is_nested]
    try:
        parts = [each.flatten()[:: each.numel() // _FINGERPRINT_ELEMENTS + 1].tolist() for each in tensors]
    except RuntimeError:
        return None
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16] if parts else None
