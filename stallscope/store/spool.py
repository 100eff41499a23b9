"""Reads a node's spool, and turns it into the Parquet and JSON files of a trial."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from stallscope.schema.records import RankRecord
from stallscope.schema.spool import (
    BATCH_ROW,
    COLLECTIVE_ROW,
    STEP_ROW,
    profile_path,
    trace_path,
)
from stallscope.schema.stacks import stacks_path
from stallscope.schema.tables import STEPS

from .collective_rows import collective_tables
from .files import replacing, write_json
from .layout import TrialFolder
from .parquet import write_table
from .spool_records import read_record, read_records
from .stacks.tables import collect_stacks

Columns = dict[str, Any]
_GPU_ONLY = [column.name for column in STEPS if column.gpu_only]


def rank_record(spool: Path, rank: int) -> RankRecord | None:
    return read_record(spool, rank)


def exit_code(spool: Path, rank: int, returncode: int) -> int:
    """The rank's exit code, forgiving a death by signal once its work was done: gloo can abort or hang in teardown."""
    record = rank_record(spool, rank) or {}
    return 0 if returncode < 0 and record.get("state") in ("stopped", "finished") else returncode


def steps_done(spool: Path, rank: int) -> int:
    try:
        with trace_path(spool, rank).open("rb") as file:
            file.seek(-8, os.SEEK_END)
            return int(np.frombuffer(file.read(8), np.int64)[0])
    except (OSError, ValueError, IndexError):
        return 0


def collect(
    spool: Path,
    trial: TrialFolder,
    complete: Callable[[RankRecord], RankRecord] = lambda record: record,
    redact: Callable[[str], str] = str,
) -> list[RankRecord]:
    """Store every rank that left a record, however it ended.

    Each record is stored as `complete` returns it, and each line of source as `redact` does.
    """
    records = read_records(spool)
    for record in records:
        rank = record["rank"]
        notes = record.pop("spool")
        tables = _tables(trace_path(spool, rank), notes)
        for name, columns in tables.items():
            for unmeasured in ["model_blocked_ns"] if record.get("timeline") == "device" else _GPU_ONLY:
                columns.pop(unmeasured, None)
            ranks = np.full(len(columns["step"]), rank)
            if len(ranks) or name == "steps":
                write_table(trial.table(name, rank), name, {"rank": ranks, **columns})
        if (profile := profile_path(spool, rank)).exists():
            with replacing(trial.profile(rank)) as draft:
                shutil.copyfile(profile, draft)
        try:
            starts = (tables["steps"]["start_ns"] - notes["clock_offset_ns"]).tolist()
            steps = dict(zip(starts, tables["steps"]["step"].tolist(), strict=True))
            collect_stacks(stacks_path(spool, record["pid"]), trial, rank, steps, redact)
        except OSError:
            raise
        except Exception as error:  # the steps are worth keeping without their stacks
            record["notes"].append(f"the sampled stacks could not be stored ({type(error).__name__}: {error})")
        write_json(trial.rank_record(rank), complete(record))
    return records


def _tables(path: Path, notes: dict[str, Any]) -> dict[str, Columns]:
    steps, collectives, batches = _read_frames(path)
    collectives["step"] = np.repeat(steps["step"], steps.pop("collectives"))
    batches["step"] = np.repeat(steps["step"], steps.pop("batches"))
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


def _read_frames(path: Path) -> list[Columns]:
    layouts = (STEP_ROW, COLLECTIVE_ROW, BATCH_ROW)
    words = np.fromfile(path, np.int64) if path.exists() else np.empty(0, np.int64)
    parts: list[list[np.ndarray]] = [[words[:0]] for _ in layouts]
    at = 0
    while at + len(layouts) < len(words):
        sizes = [int(count) * len(layout) for count, layout in zip(words[at : at + 3], layouts, strict=True)]
        at += len(layouts)
        if at + sum(sizes) >= len(words):  # cut short by a kill or a full disk
            break
        for part, size in zip(parts, sizes, strict=True):
            part.append(words[at : at + size])
            at += size
        at += 1
    return [
        dict(zip(layout, np.concatenate(part).reshape(-1, len(layout)).T, strict=True))
        for part, layout in zip(parts, layouts, strict=True)
    ]
