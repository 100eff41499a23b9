"""The tables of a trial as Parquet files."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stallscope.schema.tables import TABLES

from .files import replacing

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
            store_schema=False,
        )


def read_tables(paths: Sequence[Path], table: str, columns: Sequence[str] | None = None) -> tuple[pa.Table, list[Path]]:
    """The rows of all files that can be read, and the files that cannot. A column that a file lacks is null."""
    full = arrow_schema(table)
    names = list(columns or full.names)
    schema = pa.schema([full.field(name) for name in names])

    def read(path: Path) -> pa.Table | None:
        try:
            with pa.OSFile(os.fspath(path)) as source, pq.ParquetFile(source, pre_buffer=False) as file:
                if not _REQUIRED[table].issubset(file.schema.names):
                    return None
                found = file.read(names, use_threads=False)
            if not found.schema.equals(schema):
                arrays = [found[name] if name in found.column_names else pa.nulls(len(found)) for name in names]
                found = pa.Table.from_arrays(arrays, names=names).cast(schema)
            return found if _is_sound(found, table, path) else None
        except (OSError, ValueError, pa.ArrowException):
            return None

    if len(paths) > 16:
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            parts = list(pool.map(read, paths))
    else:
        parts = [read(path) for path in paths]
    whole = [part for part in parts if part is not None]
    damaged = [path for path, part in zip(paths, parts, strict=True) if part is None]
    return pa.concat_tables(whole or [schema.empty_table()]), damaged


def _is_sound(rows: pa.Table, table: str, path: Path) -> bool:
    """The rows are those of the rank that the file is named after, and can be placed in steps."""
    names = rows.column_names
    if not len(rows) or "rank" not in names or "step" not in names:
        return True
    rank, step, named = rows["rank"], rows["step"], path.stem.removeprefix("rank-")
    if rank.null_count or step.null_count or (named.isdigit() and rank[0].as_py() != int(named)):
        return False
    return step.to_numpy().min() >= (0 if table == "steps" else -1)
