"""A report as CSV: a row for each config. A comparison has a row for each cause."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from stallscope.schema import CAUSES
from stallscope.settings import as_text

from ..report.rows import config_rows
from ..report.trials import Entry
from .blocks import printable
from .strict_json import plain

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\n]")  # noqa: RUF001 (spreadsheets take the wide forms too)
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")


def of_report(report: Entry) -> str:
    return written(config_rows(plain(report)))


def of_comparison(comparison: Entry) -> str:
    compared = plain(comparison)
    base, new = compared["base"], compared["new"]
    rows = [(cause, base["budget_ms"][cause], new["budget_ms"][cause], compared["delta_ms"][cause]) for cause in CAUSES]
    rows.append(("step", base["step_ms"], new["step_ms"], plain(new["step_ms"] - base["step_ms"])))
    return written([dict(zip(("cause", "base_ms", "new_ms", "delta_ms"), row, strict=True)) for row in rows])


def written(rows: Sequence[Entry]) -> str:
    heads = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    lines: list[list[Any]] = [heads, *([row.get(head) for head in heads] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows([_cell(value) for value in line] for line in lines)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """Empty is not measured. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, bool):
        return as_text(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
