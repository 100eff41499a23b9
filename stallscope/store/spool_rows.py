"""Reads a rank's rows from the spool, a part at a time, and gives them as the columns of its tables."""

import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from stallscope.schema.spool import BATCH_ROW, COLLECTIVE_ROW, STEP_ROW, trace_path
from stallscope.schema.stacks import stacks_path
from stallscope.schema.tables import STEPS

from .collective_rows import collective_tables
from .holes import free_before
from .spool_records import read_record
from .stacks.reader import StackReader

Columns = dict[str, Any]
_GPU_ONLY = [column.name for column in STEPS if column.gpu_only]
_LAYOUTS = (STEP_ROW, COLLECTIVE_ROW, BATCH_ROW)
_COUNTS = struct.Struct(f"={len(_LAYOUTS)}q")


class SpoolReader:
    def __init__(self, spool: Path, rank: int, pid: int, redact: Callable[[str], str]) -> None:
        """`redact` takes secrets out of a line of source."""
        self._spool, self._rank, self._trace = spool, rank, trace_path(spool, rank)
        self._offset = self._next_step = 0
        self._stacks = StackReader(stacks_path(spool, pid), rank, redact)
        self._record: Any = None
        self.behind = False  # the last call stopped at its limit
        self.notes: list[str] = []  # for the rank's record

    def take(self, *, final: bool, most_bytes: float = float("inf")) -> dict[str, Columns]:
        """The rows that are new, by table. Until `final`, those that may still change are left for later."""
        parts = self._read_frames(final, most_bytes)
        # After the rows, so that it has every channel that they name.
        record = self._record = read_record(self._spool, self._rank) or self._record
        tables = _tables(_from_step(parts, self._next_step), record["spool"])
        for name, columns in tables.items():
            columns["rank"] = np.full(len(columns["step"]), self._rank)
            if name == "steps":
                for unmeasured in ["model_blocked_ns"] if record.get("timeline") == "device" else _GPU_ONLY:
                    del columns[unmeasured]
        if len((steps := tables["steps"])["step"]):
            starts = steps["start_ns"] - record["spool"]["clock_offset_ns"]
            ended = int(starts[-1] + steps["step_ns"][-1] + steps["validation_ns"][-1])
            self._stacks.add_steps(steps["step"].tolist(), starts.tolist(), ended)
            self._next_step = int(steps["step"][-1]) + 1
        return tables | {"stacks": self._guarded(lambda: self._stacks.take(final=final, more_steps=self.behind))}

    def frames(self, first: int = 0) -> Columns:
        """The `frames` table of the stacks taken so far, from that row on."""
        return self._guarded(lambda: self._stacks.tree.columns(first))

    def free_taken(self) -> None:
        """Give the disk space of what has been taken back. No other reader can read that part afterwards."""
        free_before(self._trace, self._offset)
        free_before(self._stacks.path, self._stacks.offset)

    def _guarded(self, read_stacks: Callable[[], Columns]) -> Columns:
        try:
            return {} if self.notes else read_stacks()
        except Exception as error:  # the steps are worth keeping without their stacks
            self.notes.append(f"the sampled stacks could not be stored ({type(error).__name__}: {error})")
            return {}

    def _read_frames(self, final: bool, most_bytes: float) -> list[Columns]:
        parts: list[list[bytes]] = [[] for _ in _LAYOUTS]
        end, steps_done, self.behind = self._offset, 0, False
        with suppress(FileNotFoundError, NotADirectoryError), self._trace.open("rb") as file:
            file.seek(end)
            while not self.behind and len(counts := file.read(_COUNTS.size)) == _COUNTS.size:
                sizes = [8 * rows * len(layout) for rows, layout in zip(_COUNTS.unpack(counts), _LAYOUTS, strict=True)]
                *frame, last = (file.read(size) for size in (*sizes, 8))
                if file.tell() < end + _COUNTS.size + sum(sizes) + 8:
                    break  # still being written, or cut short by a kill or a full disk
                for part, data in zip(parts, frame, strict=True):
                    part.append(data)
                end, (steps_done,) = file.tell(), struct.unpack("=q", last)
                self.behind = end - self._offset > most_bytes and steps_done > 1
        if steps_done == 1 and not final:  # a second optimizer may yet make the first step longer
            parts, end = [[] for _ in _LAYOUTS], self._offset
        self._offset = end
        return [
            dict(zip(layout, np.frombuffer(b"".join(part), np.int64).reshape(-1, len(layout)).T, strict=True))
            for part, layout in zip(parts, _LAYOUTS, strict=True)
        ]


def _from_step(parts: list[Columns], first: int) -> list[Columns]:
    """Gives each row its step. A late part of a step that has been taken is left out: a step has one row."""
    steps, collectives, batches = parts
    collectives["step"] = np.repeat(steps["step"], steps.pop("collectives"))
    batches["step"] = np.repeat(steps["step"], steps.pop("batches"))
    return [{name: values[columns["step"] >= first] for name, values in columns.items()} for columns in parts]


def _tables(parts: list[Columns], notes: dict[str, Any]) -> dict[str, Columns]:
    steps, collectives, batches = parts
    for columns, name in ((steps, "start_ns"), (collectives, "start_ns"), (batches, "start_ns")):
        columns[name] = columns[name] + notes["clock_offset_ns"]
    batches["fetch_start_ns"] = batches["fetch_start_ns"] + notes["clock_offset_ns"]
    batches["first"] = batches["first"].astype(bool)
    return {"steps": _whole_steps(steps, notes["warmup"]), "batches": batches, **collective_tables(collectives, notes)}


def _whole_steps(rows: Columns, warmup: int) -> Columns:
    numbers, firsts = np.unique(rows["step"], return_index=True)
    steps = {name: np.add.reduceat(values, firsts) if len(firsts) else values for name, values in rows.items()}
    steps.update(step=numbers, start_ns=rows["start_ns"][firsts], warmup=numbers < warmup)
    steps["step_ns"] = steps.pop("length_ns") - steps["validation_ns"]
    steps["forward_ns"] = steps["forward_ns"] + steps.pop("loss_ns")
    del steps["tracer_ns"]
    return steps
