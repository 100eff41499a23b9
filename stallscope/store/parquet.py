"""The tables of a trial as Parquet files."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stallscope.schema.tables import TABLES, is_duration

from .files import replacing

_LONG_FILE_ROWS = 2**16
_REQUIRED = {table: {column.name for column in columns if column.required} for table, columns in TABLES.items()}


@cache
def arrow_schema(table: str) -> pa.Schema:
    return pa.schema([(column.name, pa.type_for_alias(column.type)) for column in TABLES[table]])


def write_table(path: Path, table: str, columns: Mapping[str, Any]) -> None:
    """Write equally long columns. Those of the table that are not given are stored as null."""
    schema = arrow_schema(table)
    if unknown := set(columns) - set(schema.names):
        raise KeyError(f"the {table} table has no column {sorted(unknown)}")
    rows = len(next(iter(columns.values()), ()))
    arrays = [pa.array(columns[f.name], f.type) if f.name in columns else pa.nulls(rows, f.type) for f in schema]
    with replacing(path) as draft:
        pq.write_table(
            pa.Table.from_arrays(arrays, schema=schema),
            draft,
            compression="zstd",
            use_dictionary=[f.name for f in schema if f.type == pa.string()],
            write_statistics=False,
            write_page_checksum=True,
            store_schema=False,
        )


def read_tables(
    paths: Sequence[Path], table: str, columns: Sequence[str] | None = None, *, compact: bool = False
) -> tuple[pa.Table, list[Path]]:
    """The rows of all files that can be read, and the files that cannot. A column that a file lacks is null.

    With `compact`, a long file's durations are float32, which is half the memory and exact to seven digits.
    """
    names = list(columns or arrow_schema(table).names)
    stored = pa.schema(map(arrow_schema(table).field, names))
    narrow = pa.schema(field.with_type(pa.float32()) if is_duration(field.name) else field for field in stored)

    def conformed(rows: pa.Table) -> pa.Table:
        if rows.schema.equals(stored):
            return rows
        arrays = [rows[name] if name in rows.schema.names else pa.nulls(len(rows)) for name in names]
        return pa.Table.from_arrays(arrays, names=names).cast(stored)

    def read(path: Path) -> pa.Table | None:
        try:
            with pa.OSFile(os.fspath(path)) as source:
                file = pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True)
                if not _REQUIRED[table].issubset(file.schema.names):
                    return None
                if compact and file.metadata.num_rows > _LONG_FILE_ROWS:
                    pieces = (pa.table(rows) for rows in file.iter_batches(columns=names, use_threads=False))
                    found = pa.concat_tables(conformed(rows).cast(narrow, safe=False) for rows in pieces)
                else:
                    found = conformed(file.read(names, use_threads=False))
            return found if len(found) == file.metadata.num_rows and _is_sound(found, table, path) else None
        except (OSError, ValueError, pa.ArrowException):
            return None

    if len(paths) > 16:
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            parts = list(pool.map(read, paths))
    else:
        parts = [read(path) for path in paths]
    whole = [part for part in parts if part is not None]
    damaged = [path for path, part in zip(paths, parts, strict=True) if part is None]
    if any(part.schema != stored for part in whole):
        whole = [part.cast(narrow, safe=False) for part in whole]
    return pa.concat_tables(whole or [stored.empty_table()]), damaged


def _is_sound(rows: pa.Table, table: str, path: Path) -> bool:
    """The required values are there, and the rows are those of the file's rank and can be placed in steps."""
    names = rows.column_names
    if any(rows[name].null_count for name in _REQUIRED[table].intersection(names)):
        return False
    if not len(rows) or "rank" not in names or "step" not in names:
        return True
    rank, step, named = rows["rank"].to_numpy(), rows["step"].to_numpy(), path.stem.removeprefix("rank-")
    if not named.isdecimal() or (rank != int(named)).any():
        return False
    return bool(step.min() >= 0 and np.diff(np.sort(step)).all() if table == "steps" else step.min() >= -1)
