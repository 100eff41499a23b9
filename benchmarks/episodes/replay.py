"""Writes a stored run again as its job wrote it, by its timestamps, so that it can be followed on a simulated clock."""

import itertools
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from stallscope.analysis.data.trial import load_run
from stallscope.analysis.follow.follower import POLL_S, Follower
from stallscope.schema.watch import Update
from stallscope.store.files import write_json
from stallscope.store.layout import RunFolder
from stallscope.store.liveness import HEARTBEAT_S
from stallscope.store.log import LogWriter
from stallscope.store.parquet import read_tables

_TABLES = ("steps", "collectives", "batches", "stacks")


class Replay:
    """Each rank stores its finished steps once a heartbeat, at a phase of its own, and their stacks a heartbeat later.

    Times are in seconds since the first step began.
    """

    def __init__(self, stored: Path, out: Path, repeat: int = 0) -> None:
        self._source = source = load_run(stored).trials[0]
        self.trial = RunFolder(out).trial(f"{source.record['config']}-r{repeat}")
        own = {"id": self.trial.path.name, "config": source.record["config"], "repeat": repeat}
        write_json(self.trial.record, own | {"ranks": source.world_size})
        shutil.copy(RunFolder(stored).record, out)
        self._ranks = [_Rank(self, rank) for rank in sorted(source.ranks)]
        self._phases = np.random.default_rng(0).uniform(0, HEARTBEAT_S, len(self._ranks))
        self.set_state("running")
        self.lasts_s = max(float(rank.ends_s[-1]) for rank in self._ranks)

    def read(self, table: str, rank: int) -> pa.Table:
        return read_tables([self._source.folder.file_of(table, rank)], table)[0]

    def start_s(self, step: int) -> float:
        return float(self._ranks[0].ends_s[step - 1])

    def set_state(self, state: str, **more: Any) -> None:
        for rank, record in self._source.ranks.items():
            write_json(self.trial.rank_record(rank), {**record, "state": state, "supervisor": "", **more})

    def write_until(self, now_s: float) -> None:
        for rank, phase in zip(self._ranks, self._phases, strict=True):
            rank.store((now_s - phase) // HEARTBEAT_S * HEARTBEAT_S + phase)

    def followed(self) -> Iterator[tuple[float, Update, float]]:
        """The time of each poll, its update, and the CPU seconds that it took."""
        follower = Follower(self.trial.path.parent.parent)
        for now_s in itertools.count(0, POLL_S):
            self.write_until(now_s if now_s < self.lasts_s else self.lasts_s + 3 * HEARTBEAT_S)
            if 0 <= now_s - self.lasts_s < POLL_S:
                self.set_state("finished")
            began = time.process_time()
            update = follower.poll(now_s)
            yield now_s, update, time.process_time() - began
            if follower.over:
                return


class _Rank:
    def __init__(self, replay: Replay, rank: int) -> None:
        self._tables = {name: _columns(replay.read(name, rank).sort_by("step")) for name in _TABLES}
        steps = self._tables["steps"]
        lengths = steps["step_ns"] + steps.get("validation_ns", 0)
        self.ends_s = np.asarray(steps["start_ns"] - steps["start_ns"][0] + lengths) / 1e9
        self._writer, self._sent, self._stored_s = (
            LogWriter(replay.trial.rows_log(rank)),
            dict.fromkeys(_TABLES, 0),
            0.0,
        )
        if frames := _columns(replay.read("frames", rank)):
            LogWriter(replay.trial.frames_log(rank)).append({"frames": frames})

    def store(self, now_s: float) -> None:
        if now_s <= self._stored_s:
            return
        new, self._stored_s = {}, now_s
        for name, columns in self._tables.items():
            finished = np.searchsorted(self.ends_s, now_s - HEARTBEAT_S * (name == "stacks"))
            rows = slice(self._sent[name], int(np.searchsorted(columns.get("step", []), finished)))
            new[name], self._sent[name] = {key: values[rows] for key, values in columns.items()}, rows.stop
        self._writer.append(new)


def _columns(table: pa.Table) -> dict[str, np.ndarray]:
    return {
        name: np.array(values.to_pylist(), object) if values.null_count else values.to_numpy()
        for name, values in zip(table.column_names, table.columns, strict=True)
        if values.null_count < len(values)
    }
