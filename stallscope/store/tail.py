"""Follows a trial while it is written, and reads each row once."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from .layout import TrialFolder, log_suffix
from .log import LogReader
from .log_tables import Piece, to_arrow
from .parquet import arrow_schema, read_from_row

_MOST_BYTES = 2**23  # of logs or Parquet files in one call. Unpacked, they are about ten times that


class TrialTail:
    """A rank's rows come in order, also when its log becomes Parquet. A step's stacks may come after the step."""

    def __init__(
        self,
        trial: TrialFolder,
        tables: Sequence[str] = ("steps", "collectives", "batches", "stacks"),
        history_bytes: int | None = None,
    ) -> None:
        """With `history_bytes`, each log is first read from that far before its end."""
        self._trial, self._tables, self._history_bytes = trial, tables, history_bytes
        self._readers: dict[Path, LogReader] = {}
        self._next_row: dict[tuple[str, str], int] = defaultdict(int)  # by table, and by rank or host
        self._finished: set[tuple[str, str]] = set()
        self.behind = False  # the last call stopped at its limit, and may have left rows for the next

    def read(self) -> dict[str, pa.Table]:
        """The rows of all ranks that are new since the last call, by table. What cannot be read now is tried again."""
        self.behind = False
        pieces: dict[str, list[Piece]] = {table: [] for table in self._tables}
        suffixes = {log_suffix(table) for table in self._tables}
        logs = [path for suffix in sorted(suffixes) for path in self._trial.logs(suffix)]
        for path in logs:
            with suppress(OSError):
                self._read_log(path, pieces, _MOST_BYTES // len(logs))
        found = {}
        for table, its_pieces in pieces.items():
            logged = {path.stem for path in logs if path.suffix == log_suffix(table)}
            stored = self._read_parquet(table, logged)
            found[table] = pa.concat_tables([to_arrow(its_pieces, arrow_schema(table)), *stored])
        return found

    def _read_log(self, path: Path, pieces: dict[str, list[Piece]], most_bytes: int) -> None:
        if (reader := self._readers.get(path)) is None:
            reader = self._readers[path] = LogReader(path, self._history_bytes)
        owner, taken = path.stem, 0
        for block in reader.blocks():
            for table, chunk in block.tables.items():
                if table in pieces and chunk.first_row >= self._next_row[table, owner]:
                    self._next_row[table, owner] = chunk.first_row + chunk.rows
                    pieces[table].append(Piece(reader.columns[table], chunk))
                    taken += len(chunk.packed)
            if taken > most_bytes:
                self.behind = True
                return

    def _read_parquet(self, table: str, logged: set[str]) -> list[pa.Table]:
        """A Parquet file has the rows of the log that it replaced, in their order."""
        paths = [
            path
            for path in self._trial.parquet_files(table)
            if path.stem not in logged and (table, path.stem) not in self._finished
        ]
        found = []
        for path in paths:
            key = table, path.stem
            with suppress(OSError, ValueError, pa.ArrowException):
                rows, total = read_from_row(path, table, self._next_row[key], _MOST_BYTES // len(paths))
                found.append(rows)
                self._next_row[key] += len(rows)
                if self._next_row[key] >= total:
                    self._finished.add(key)
                else:
                    self.behind = True
        return found
