"""Runs in loader workers. Each batch travels to the rank with an account of how it was made."""

from collections.abc import Callable
from contextlib import suppress
from time import perf_counter_ns, process_time_ns
from typing import Any

from torch.utils.data._utils import fetch, pin_memory  # private: a batch is made in the fetchers, with no hook

from ..recording.counters import OtherThreads, ThreadCounters
from ..recording.timeline import Stall
from ..sampling.subjects import WorkerSampling
from .fetches import fetch_columns

_FEEDER_NS = 2_000_000  # about what the worker's other thread takes to send the previous batch


class Stamped:
    __slots__ = ("batch", "made_by")

    def __init__(self, batch: Any, made_by: dict[str, int]) -> None:
        self.batch, self.made_by = batch, made_by

    def __reduce__(self) -> tuple[Any, ...]:
        return Stamped, (self.batch, self.made_by)

    def pin_memory(self) -> "Stamped":
        return Stamped(pin_memory.pin_memory(self.batch), self.made_by)


class WorkerStart:
    """A picklable `worker_init_fn` that calls the script's own."""

    def __init__(self, own: Callable[[int], None] | None) -> None:
        self._own, self._sampling = own, WorkerSampling()

    def __call__(self, worker: int) -> None:
        if self._own is not None:
            self._own(worker)
        with suppress(Exception):  # the rank sees batches without stamps, and charges its waits to no cause
            stamper = _Stamper(worker, self._sampling)
            for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
                fetcher.fetch = stamper.stamping(fetcher.fetch)  # type: ignore[method-assign]
            self._sampling.start(lambda: stamper.fetching)


class _Stamper:
    def __init__(self, worker: int, sampling: WorkerSampling) -> None:
        self._worker, self._sampling = worker, sampling
        self._counters, self._helpers = ThreadCounters(), OtherThreads()
        self._fetcher: object = None
        self.fetching = False
        self._accounted_ns = 0  # of the process's CPU time

    def stamping(self, original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def stamped_fetch(fetcher: Any, indices: Any) -> Any:
            if self.fetching:  # a loader inside the dataset
                return original(fetcher, indices)
            first, self._fetcher = fetcher is not self._fetcher, fetcher
            woken_late = self._counters.advance(0)[0]
            self._helpers.advance()
            self.fetching, start = True, perf_counter_ns()
            try:
                batch = original(fetcher, indices)
            finally:
                self.fetching = False
            span = perf_counter_ns() - start
            runq, blocked, read, _, faults = self._counters.advance(span)
            self._sampling.fetched(span)
            # A data set that reads or decodes in threads of its own is blocked while they do.
            helpers_cpu, helpers_read, helpers_faults = self._helpers.advance()
            helpers_cpu *= helpers_cpu > _FEEDER_NS
            own_cpu, blocked = max(0, span - runq - blocked), max(0, blocked - helpers_cpu)
            read, faults = read + helpers_read, faults + helpers_faults
            before, self._accounted_ns = self._accounted_ns, process_time_ns()
            storage = blocked if read or faults else 0
            stall = Stall(runq + woken_late, storage, blocked - storage, read, faults)
            made_by = fetch_columns(self._worker, first, start - woken_late, span - runq - blocked, stall)
            made_by["upkeep_cpu_ns"] = max(0, self._accounted_ns - before - own_cpu - helpers_cpu)
            return Stamped(batch, made_by)

        return stamped_fetch
