"""Appends a rank's rows to its spool, and keeps its record there up to date."""

import os
import time
import traceback
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from stallscope.schema.records import RankRecord
from stallscope.schema.spool import BATCH_ROW, COLLECTIVE_ROW, STEP_ROW, trace_path
from stallscope.store.spool_records import write_record

from ..log import warn
from .timeline import Timeline

_FLUSH_EVERY_NS = 50_000_000  # a killed rank loses at most this much


class Step(NamedTuple):
    """What a timeline holds at the end of a step. A GPU's steps are stored later, once it has finished them."""

    since: int
    totals: list[int]
    collectives: list[tuple[int, ...]]
    batches: list[tuple[int, ...]]


class Recorder:
    def __init__(self, spool: Path, record: RankRecord, warmup: int) -> None:
        self.record = record
        self.may_write: Callable[[], bool] = lambda: True  # the record's place may be another process's
        self._spool = spool
        self._channels: dict[tuple[str, str, int], int] = {}
        self._notes: dict[str, Any] = {"warmup": warmup, "clock_offset_ns": time.time_ns() - time.perf_counter_ns()}
        self._steps, self._collectives, self._batches = array("q"), array("q"), array("q")
        self._steps_done = 0
        self._flushed_at = 0
        self._file: int | None = None
        self._broken = False

    def set_warmup(self, steps: int) -> None:
        self._notes["warmup"] = steps
        self.save_record()

    def channel(self, group: str, kind: str, size: int) -> int:
        key = (group, kind, size)
        if key not in self._channels:
            self._channels[key] = len(self._channels)
            self.save_record()
        return self._channels[key]

    def add_step(self, number: int, start_ns: int, timeline: Timeline | Step) -> None:
        row = [number, start_ns, timeline.since - start_ns, len(timeline.collectives), len(timeline.batches)]
        self._steps.fromlist(row + timeline.totals)
        for collective in timeline.collectives:
            self._collectives.extend(collective)
        for batch in timeline.batches:
            self._batches.extend(batch)
        self._steps_done = number + 1
        if timeline.since - self._flushed_at >= _FLUSH_EVERY_NS:
            self._flushed_at = timeline.since
            self.flush()

    def flush(self) -> None:
        parts = (self._steps, self._collectives, self._batches)
        if self._steps and not self._broken:
            layouts = (STEP_ROW, COLLECTIVE_ROW, BATCH_ROW)
            counts = array("q", [len(part) // len(layout) for part, layout in zip(parts, layouts, strict=True)])
            try:
                self._append(b"".join((counts, *parts, array("q", [self._steps_done]))))
            except OSError as error:
                self._stop_recording(error)
        for part in parts:
            del part[:]

    def _stop_recording(self, error: OSError) -> None:
        if not self._broken:
            self._broken = True
            first = self._steps[0] if self._steps else self._steps_done
            self.note(
                f"steps from step {first} on were not recorded, because the spool could not be written "
                f"({error.strerror}). Set TMPDIR to a local disk with room"
            )

    def _append(self, frame: bytes) -> None:
        if self._file is None:
            path = trace_path(self._spool, self.record["rank"])
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        while frame:
            frame = frame[os.write(self._file, frame) :]

    def note(self, text: str, *, blinding: bool = False) -> None:
        """Tell the user now and in the report. A blinding note is one after which no verdict can be trusted."""
        notes = self.record["unsupported"] if blinding else self.record["notes"]
        if text not in notes:
            notes.append(text)
            warn(f"rank {self.record['rank']}: {text}")
            self.save_record()

    def note_failure(self, part: str, error: Exception, *, blinding: bool = False) -> None:
        """Note that a part of the tracer has failed, and keep its traceback for `--verbose`."""
        if (text := "".join(traceback.format_exception(error))) not in self.record.setdefault("tracebacks", []):
            self.record["tracebacks"].append(text)
        self.note(f"{part} failed and turned itself off ({type(error).__name__}: {error})", blinding=blinding)

    def save_record(self) -> None:
        if not self.may_write():
            return
        spool_notes = {**self._notes, "channels": list(self._channels)}
        try:
            write_record(self._spool, {**self.record, "spool": spool_notes})
        except OSError as error:
            self._stop_recording(error)  # later rows could name channels that the stored record lacks
