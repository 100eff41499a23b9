"""One trial as it was stored. What is damaged or missing is left out, and named in `notes`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from stallscope.schema import Settings
from stallscope.schema.records import PEER_GONE, Effect, Failure, RankRecord, RunRecord, TrialRecord
from stallscope.schema.tables import TABLES
from stallscope.store.files import open_run, read_json
from stallscope.store.layout import TrialFolder
from stallscope.store.parquet import read_tables

from ..wording import ranks_text

Columns = dict[str, np.ndarray]
_WORTH_RELEASING_BYTES = 2**20
_FIELD_TYPES = {
    **dict.fromkeys(("rank", "world_size"), int),
    **dict.fromkeys(("loaders", "models", "notes", "unsupported"), list),
    **dict.fromkeys(("startup_ns", "effective", "cpu", "gpu", "memory", "versions", "error"), dict),
    "host": str,
}


@dataclass
class StoredTrial:
    folder: TrialFolder
    record: TrialRecord
    run: RunRecord
    settings: Settings
    notes: list[str] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.record["id"]

    @cached_property
    def ranks(self) -> dict[int, RankRecord]:
        records = self._read_records(self.folder.rank_records(), "rank")
        return {record["rank"]: cast(RankRecord, record) for record in records}

    @cached_property
    def machines(self) -> list[dict[str, Any]]:
        return self._read_records(self.folder.machines(), "host")

    @property
    def world_size(self) -> int:
        if own := [record["world_size"] for record in self.ranks.values() if "parent_pid" in record]:
            return max(own)  # the script started its ranks, whatever the launcher was asked for
        return max([self.record["ranks"], *(record.get("world_size") or 0 for record in self.ranks.values())])

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(record["host"] for record in self.ranks.values() if record.get("host")))

    @cached_property
    def failure(self) -> Failure | None:
        """The orchestrator's account, or for a trace that of the rank that failed first."""
        if "status" in self.record:
            return self.record.get("failure")
        failed = [record for record in self.ranks.values() if record.get("state") in ("failed", "running")]
        if not failed:
            return None
        first = min(failed, key=_failure_order)
        error = first.get("error")
        message = f"{error['type']}: {error['message']}" if error else "it is still running, or was killed outright"
        tail = error.get("log_tail", "") if error else ""
        kind = "crash" if error else "unfinished"
        return Failure(kind=kind, rank=first["rank"], host=first.get("host"), message=message, log_tail=tail)

    @property
    def status(self) -> str:
        return self.record.get("status") or ("failed" if self.failure else "ok")

    @cached_property
    def effective(self) -> dict[str, Effect]:
        """A setting took effect if it did so on any rank."""
        effects = dict(self.record.get("effective", {}))
        from_ranks: dict[str, Effect] = {}
        for record in self.ranks.values():
            for key, effect in record.get("effective", {}).items():
                if key not in from_ranks or (effect["applied"] and not from_ranks[key]["applied"]):
                    from_ranks[key] = effect
        return effects | from_ranks

    @property
    def models(self) -> list[dict[str, Any]]:
        """The DDP models, which are the same on every rank."""
        return next((record.get("models", []) for record in self.ranks.values()), [])

    @property
    def loads_in_background(self) -> bool:
        loaders = (loader for record in self.ranks.values() for loader in record.get("loaders", []))
        return any(loader.get("background_thread") for loader in loaders)

    def training_loaders(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for rank, record in self.ranks.items():
            yield from ((rank, loader) for loader in record.get("loaders", []) if loader.get("trains"))

    def table(self, name: str, columns: Sequence[str] | None = None, *, compact: bool = False) -> pa.Table:
        table, damaged = read_tables(self.folder.table_files(name), name, columns, compact=compact)
        self._note_damaged(damaged)
        return table

    def frame(self, table: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """All ranks' rows of a table, as stored: times are in nanoseconds. NaN is not measured. Text is categorical."""
        return self.table(table, columns).to_pandas(strings_to_categorical=True)

    def measures(self, table: str, without: Sequence[str] = ()) -> pd.DataFrame:
        """A table to compute with. Durations are float32, a measure that no row has is left out, and nulls are 0."""
        names = [column.name for column in TABLES[table] if column.name not in without]
        stored = dict(zip(names, self.table(table, names, compact=True).columns, strict=True))
        columns = {}
        for name in names:
            values = stored.pop(name)  # so that only one column is ever held twice
            if values.type == pa.string():
                text = values.fill_null("").combine_chunks().dictionary_encode()
                columns[name] = pd.Categorical.from_codes(text.indices.to_numpy(), text.dictionary.to_pylist())
            elif not values.null_count:
                columns[name] = values.to_numpy()
            elif values.null_count < len(values):
                columns[name] = values.fill_null(pa.scalar(0).cast(values.type)).to_numpy()
            if values.nbytes > _WORTH_RELEASING_BYTES:
                pa.default_memory_pool().release_unused()
        return pd.DataFrame(columns, copy=False)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_missing(self, present: Sequence[int]) -> bool:
        """Note the ranks that are not among those with steps, and return whether there are any."""
        if missing := sorted(set(range(self.world_size)) - set(present)):
            self.note(
                f"Steps are missing for {ranks_text(missing)} of {self.world_size}, "
                "so transfer cannot be told from waiting: `network` is an upper bound."
            )
        return bool(missing)

    def _read_records(self, paths: list[Path], key: str) -> list[dict[str, Any]]:
        records, damaged = [], []
        for path in paths:
            try:
                record = read_json(path)
                if record[key] is None or not all(_has_its_type(*field) for field in record.items()):
                    raise ValueError("a field has the wrong type")
                records.append(record)
            except (OSError, ValueError, KeyError):
                damaged.append(path)
        self._note_damaged(damaged)
        return records

    def _note_damaged(self, paths: list[Path]) -> None:
        if paths:
            names = ", ".join(str(path.relative_to(self.folder.path)) for path in paths[:3])
            more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
            self.note(f"Damaged, and left out: {names}{more}.")


def arrays(frame: pd.DataFrame) -> Columns:
    """A frame's columns, without a copy."""
    return {str(name): column.to_numpy() for name, column in frame.items()}


def _has_its_type(name: str, value: object) -> bool:
    return value is None or isinstance(value, _FIELD_TYPES.get(name, object))


def _failure_order(record: RankRecord) -> tuple[bool, float]:
    """Ranks that lost a peer, or that the launcher ended, come last whatever their clocks say."""
    error = record.get("error", {})
    message = error.get("message", "SIGTERM")
    return bool(PEER_GONE.search(message)) or message.endswith("SIGTERM"), error.get("time_ns", float("inf"))


@dataclass
class Run:
    path: Path
    record: RunRecord
    trials: list[StoredTrial]
    notes: list[str]


def load_run(path: Path) -> Run:
    """Reads the trials' records only. Their tables are read when they are asked for."""
    folder, record = open_run(path)
    settings = {config["id"]: config["settings"] for config in record["configs"]}
    run = Run(path, record, [], [])
    for trial in folder.trials():
        try:
            stored = cast(TrialRecord, read_json(trial.record))
            stored.update({"id": stored["id"], "ranks": int(stored["ranks"]), "repeat": stored["repeat"]})
            run.trials.append(StoredTrial(trial, stored, record, settings[stored["config"]]))
        except (OSError, ValueError, KeyError, TypeError):
            run.notes.append(f"The trial {trial.path.name} is left out: its trial.json is missing or damaged.")
    return run
