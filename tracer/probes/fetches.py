"""Records each wait for a batch, whatever its source."""

from threading import get_ident
from typing import Any

from stallscope.schema.facts import Loader
from stallscope.schema.spool import batch_row
from stallscope.schema.tables import NO_BATCH, OWN_PROCESS

from ..recording.session import Session
from ..recording.timeline import DATA, HOST, LOSS, NO_STALL, SAMPLES, Stall
from ..recording.validation import Source
from .background import Asked, Background
from .guard import RAISED
from .tensors import leading_size, size_bytes, tensors_in

OPENED = object()  # in place of a batch: the loader started its workers
DROPPED = object()  # or it stopped them, before its last batch
Token = tuple[Source, int, int, int] | Asked


class Fetches:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._timeline = session.timeline
        self._after_stop = 0
        self._counted_in_step = -1
        self._background = Background(session.timeline)
        session.before_step_is_stored.append(self._background.hand_over)

    def new_source(self, facts: Loader) -> Source:
        loaders = self._session.record["loaders"]
        loaders.append(facts)
        facts["trains"] = False
        source = Source(len(loaders) - 1, facts)
        self._session.validation.sources.append(source)
        return source

    def counted_samples(self) -> bool:
        """Whether the open step's batches say how many samples it has. Otherwise the model's inputs do."""
        return self._counted_in_step == self._session.steps_done

    def begin(self, source: Source, *, opening: bool = False) -> Token | None:
        session, timeline = self._session, self._timeline
        if get_ident() != timeline.thread:
            return self._background.begin(source)
        if timeline.phase == DATA:  # a loader inside a dataset
            return None
        if session.stopping and not opening and not self._after_stop:
            self._after_stop = 1  # one more fetch, which lets a loop that is over anyway end by itself
            return None
        session.proceed()
        resumed = timeline.switch(DATA)
        session.validation.fetching(source, opening=opening)
        return source, resumed, timeline.since, timeline.totals[DATA]

    def end(self, token: Token, batch: Any) -> None:
        if isinstance(token, Asked):
            wait, stall = self._background.end(token)
            size = size_bytes(tensors_in(batch)) if _is_batch(batch) else 0
            row = _account(token.source, batch, token.start_ns, wait, stall, size)
            self._background.add(token.source, batch_row(row | {"wait_ns": 0, "background_ns": wait}))
            return
        source, resumed, start, waited_before = token
        timeline = self._timeline
        timeline.switch(HOST if resumed == LOSS and source.facts["kind"] == "DataLoader" else resumed)
        wait = timeline.totals[DATA] - waited_before
        size = 0
        if _is_batch(batch):
            tensors = tensors_in(batch)
            size = size_bytes(tensors)
            rows, stated = leading_size(tensors), source.facts["batch_size"]
            if (stated or rows) and source.facts["kind"] != "iterator":
                timeline.totals[SAMPLES] += rows if not stated or 0 < rows <= stated else stated
                self._counted_in_step = self._session.steps_done
        stall = timeline.stalls.pop(DATA, NO_STALL)
        timeline.batches.append(batch_row(_account(source, batch, start, wait, stall, size)))
        if batch is RAISED or batch is DROPPED:
            self._session.validation.closed(source, exhausted=batch is RAISED)


def _is_batch(batch: Any) -> bool:
    return batch is not RAISED and batch is not OPENED and batch is not DROPPED


def fetch_columns(worker: int, first: bool, start_ns: int, cpu_ns: int, stall: Stall) -> dict[str, int]:
    """The columns of the `batches` table that say how a batch was made."""
    row = {"worker": worker, "first": first, "fetch_start_ns": start_ns, "fetch_cpu_ns": max(0, cpu_ns)}
    row |= {"fetch_runq_ns": stall.runq_ns, "fetch_storage_ns": stall.storage_ns, "fetch_blocked_ns": stall.blocked_ns}
    return row | {"read_bytes": stall.read_bytes, "major_faults": stall.major_faults, "upkeep_cpu_ns": 0}


def _account(source: Source, batch: Any, start: int, wait: int, stall: Stall, size: int) -> dict[str, int]:
    """A row of the `batches` table, by column."""
    runq, storage, blocked = stall[:3]
    made_by, first = source.made_by, source.fresh
    sampler_cpu = sampler_blocked = 0
    if source.sampler_ns:
        sampler_cpu = min(source.sampler_cpu_ns, wait)
        most_blocked = blocked + storage * bool(source.facts["num_workers"])  # without workers, reads are the fetch's
        sampler_blocked = max(0, min(source.sampler_ns - sampler_cpu - runq, most_blocked))
    source.taken += _is_batch(batch)
    source.exhausted = batch is RAISED
    source.made_by, source.fresh, source.sampler_ns, source.sampler_cpu_ns = None, batch is OPENED, 0, 0
    if made_by is None:
        worker = NO_BATCH if source.facts["num_workers"] and not _is_batch(batch) else OWN_PROCESS
        own = stall._replace(blocked_ns=max(0, blocked - sampler_blocked)) if sampler_blocked else stall
        made_by = fetch_columns(worker, first, start, wait - runq - storage - blocked - sampler_cpu, own)
    row = {"loader": source.index, "start_ns": start, "wait_ns": wait, "background_ns": 0, "batch_bytes": size}
    return row | made_by | {"wait_runq_ns": runq, "sampler_cpu_ns": sampler_cpu, "sampler_blocked_ns": sampler_blocked}
