"""Records each wait for a batch, whatever its source."""

from threading import get_ident
from typing import Any

from stallscope.schema.tables import NO_BATCH, OWN_PROCESS

from ..session import Session
from ..timeline import DATA, HOST, LOSS, NO_STALL, SAMPLES
from ..validation import Source
from .guard import RAISED
from .tensors import leading_size, size_bytes, tensors_in

OPENED = object()  # in place of a batch: the loader started its workers
Token = tuple[Source, int, int, int]


class Fetches:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._timeline = session.timeline
        self._after_stop = 0

    def new_source(self, facts: dict[str, Any]) -> Source:
        loaders = self._session.record["loaders"]
        loaders.append(facts)
        facts["trains"] = False
        return Source(len(loaders) - 1, facts)

    def begin(self, source: Source, *, opening: bool = False) -> Token | None:
        session, timeline = self._session, self._timeline
        if get_ident() != timeline.thread:
            source.facts["background_thread"] = True
            return None
        if timeline.phase == DATA:  # a loader inside a dataset
            return None
        if session.stopping and not opening and not self._after_stop:
            self._after_stop = 1  # one more fetch, which lets a loop that is over anyway end by itself
            return None
        session.proceed()
        resumed = timeline.switch(DATA)
        session.validation.fetching(source, opening=opening)
        return source, resumed, timeline.since, timeline.totals[DATA]

    def end(self, token: Token, batch: Any, made_by: tuple[int, ...] | None = None) -> None:
        """`made_by` is a worker's account of the batch: the spool's batch row from `worker` on."""
        source, resumed, start, waited_before = token
        timeline = self._timeline
        timeline.switch(HOST if resumed == LOSS and source.facts["kind"] == "DataLoader" else resumed)
        wait = timeline.totals[DATA] - waited_before
        runq, storage, blocked, read, faults = timeline.stalls.pop(DATA, NO_STALL)
        size = 0
        if batch is RAISED or batch is OPENED:
            worker = NO_BATCH if source.facts["num_workers"] else OWN_PROCESS
        else:
            worker, tensors = OWN_PROCESS, tensors_in(batch)
            size = size_bytes(tensors)
            rows, stated = leading_size(tensors), source.facts["batch_size"]
            timeline.totals[SAMPLES] += rows if not stated or 0 < rows <= stated else stated
        if made_by is None:
            times = (wait - runq - storage - blocked, runq, storage, blocked)
            made_by = (worker, source.fresh, start, *times, read, faults, 0)
        source.fresh = batch is OPENED
        timeline.batches.append((source.index, start, wait, runq, size, *made_by))
        if batch is RAISED:
            self._session.validation.exhausted(source)
