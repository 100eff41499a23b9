"""The user's own lines, and what is left of compute by pass and module."""

from collections.abc import Sequence
from pathlib import PurePath

from stallscope.schema.lines import Line, SlowerLine
from stallscope.schema.report import ConfigReport

from .. import wording
from . import figures
from .blocks import Block, Cell, Table, Text

_MOST_LINES = 5  # in a brief report
_LEAST_SHARE = 0.01  # of the step or of start-up, for a line to be listed


def place(line: Line) -> str:
    return f"{PurePath(line.file).name}:{line.line}"


def sentence(line: Line, ms: float | None = None) -> str:
    """Such as `dataset.py:58, in PIL.Image.resize (41.0 ms a step): image = image.resize(size)`."""
    text = place(line) + (f", in {line.callee}" if line.callee else "")
    text += f" ({wording.ms(line.ms)} a step)" if ms is None else f" ({wording.ms(ms)} more a step)"
    return f"{text}: {line.source}" if line.source else text


def guilty(config: ConfigReport) -> Line | None:
    """The line that the verdict points at."""
    return next((line for line in config.lines if line.place == config.verdict.where), None)


def of_steps(config: ConfigReport, brief: bool) -> list[Block]:
    if not config.repeats:
        return []
    key = "Time that the step lost to each line, from sampled stacks. The model's own passes are left out."
    return [*_table(config.lines, config.mean_ms, key, brief), *_compute(config, brief)]


def of_startup(config: ConfigReport, whole_ms: float, brief: bool) -> list[Block]:
    return _table(config.startup_lines, whole_ms, "The lines that start-up spent most time in.", brief)


def slower(lines: Sequence[SlowerLine], step_ms: float) -> list[Block]:
    rows = [[figures.signed(line.delta_ms, step_ms), *_cells(line, step_ms)] for line in lines[:_MOST_LINES]]
    return [Table(["change", "ms", "cause", "line", "code"], "rrllw", rows)] if rows else []


def _table(lines: Sequence[Line], whole_ms: float, key: str, brief: bool) -> list[Block]:
    found = table(lines[: _MOST_LINES if brief else None], whole_ms)
    return found and [*found, Text(key, "faint")]


def table(lines: Sequence[Line], whole_ms: float) -> list[Block]:
    """Of the lines that take a share worth listing, if there are any."""
    rows = [_cells(line, whole_ms) for line in lines if line.ms >= _LEAST_SHARE * whole_ms]
    return [Table(["ms", "cause", "line", "code"], "rllw", rows)] if rows else []


def _cells(line: Line, scale: float) -> list[Cell]:
    cause = line.cause + ("" if line.rank is None else f" (rank {line.rank})")
    code = (line.source or f"in {line.function}") + (f"  -> {line.callee}" if line.callee else "")
    return [figures.number(line.ms, scale), cause, place(line), code]


def _compute(config: ConfigReport, brief: bool) -> list[Block]:
    if (split := config.compute_ms) is None:
        return []
    passes = {"forward": split.forward_ms, "backward": split.backward_ms, "the optimizer": split.optimizer_ms}
    text = "Compute: " + ", ".join(f"{wording.ms(ms)} in {name}" for name, ms in passes.items() if ms is not None)
    modules = [f"{each.name} ({each.kind}) {wording.ms(each.forward_ms)}" for each in split.modules]
    text += (
        f". Forward, by module: {figures.listed(modules, _MOST_LINES if brief else len(modules))}." if modules else "."
    )
    return [Text(text)]
