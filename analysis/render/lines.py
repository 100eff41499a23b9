"""The user's own lines, and what is left of compute by pass and module."""

from collections.abc import Sequence
from pathlib import PurePath

from stallscope.schema.lines import ComputeSplit, Line, SlowerLine
from stallscope.schema.report import Comparison, ConfigReport

from .. import wording
from . import figures
from .blocks import Block, Cell, Table, Text

_MOST_LINES = 5  # in a brief report
_LEAST_SHARE = 0.01  # of the step or of start-up, for a line to be listed
_EXPLAINS = 0.25  # of a slowdown, for a line, a pass or a module to stand for it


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


def of_slowdown(comparison: Comparison) -> list[tuple[str, str]]:
    """Where the new run lost its time. A line that explains little of it is not passed off as the reason."""
    base, new = comparison.base, comparison.new
    scale = new.mean_ms / (1 + comparison.slowdown) / base.mean_ms  # of the base's step, to the new batch
    lost_ms = new.mean_ms - scale * base.mean_ms
    line = next(iter(comparison.lines), None)
    said = [("Where", text) for text in _slower_passes(base.compute_ms, new.compute_ms, scale, _EXPLAINS * lost_ms)]
    if line and line.delta_ms >= _EXPLAINS * lost_ms:
        said.insert(0, ("Where", sentence(line, line.delta_ms)))
    elif line:
        said.append(("Also", f"{line.delta_ms / lost_ms:.0%} of it is at {sentence(line, line.delta_ms)}"))
    return said


def _slower_passes(base: ComputeSplit | None, new: ComputeSplit | None, scale: float, least_ms: float) -> list[str]:
    """The model's own passes have no lines, so a slowdown in them is named by its pass and its module."""
    if base is None or new is None:
        return []
    before, texts = _passes(base), []
    for name, ms in _passes(new).items():
        if name in before and (grown_ms := ms - scale * before[name]) >= least_ms:
            module = _slower_module(base, new, scale, grown_ms / 2) if name == "forward" else ""
            texts.append(f"{wording.ms(grown_ms)} more in {name}{module}")
    return [f"In the model: {'; '.join(texts)}."] if texts else []


def _slower_module(base: ComputeSplit, new: ComputeSplit, scale: float, least_ms: float) -> str:
    before = {each.name: each.forward_ms for each in base.modules}
    grown = [(each.forward_ms - scale * before.get(each.name, 0), each.name, each.kind) for each in new.modules]
    ms, name, kind = max(grown, default=(0, "", ""))
    return f", most of it in the module {name} ({kind})" if before and name and ms >= least_ms else ""


def _passes(split: ComputeSplit) -> dict[str, float]:
    passes = {"forward": split.forward_ms, "backward": split.backward_ms, "the optimizer": split.optimizer_ms}
    return {name: ms for name, ms in passes.items() if ms is not None}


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
    text = "Compute: " + ", ".join(f"{wording.ms(ms)} in {name}" for name, ms in _passes(split).items())
    modules = [f"{each.name} ({each.kind}) {wording.ms(each.forward_ms)}" for each in split.modules]
    text += (
        f". Forward, by module: {figures.listed(modules, _MOST_LINES if brief else len(modules))}." if modules else "."
    )
    return [Text(text)]
