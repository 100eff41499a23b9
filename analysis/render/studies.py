"""The sections for a sweep's studies."""

from collections.abc import Sequence

from stallscope.schema import CAUSES, Settings
from stallscope.schema.report import Report
from stallscope.schema.studies import (
    DifferentialCheck,
    LinkStudy,
    LoaderStudy,
    ParallelStudy,
    ScalingRow,
    ScalingSeries,
    SettingEffect,
    StudyRow,
)

from .. import wording
from . import figures
from .blocks import NOT_MEASURED, Block, Cell, Section, Table, Text
from .budgets import cause_text

_MOST_SERIES = 4
_MOST_CHECKS = 12
_CHECKS = {"input": "synthetic data", "storage": "a warm cache", "communication": "no gradient traffic"}


def sections(report: Report, brief: bool) -> list[Section]:
    """Effects are left out where each is one config's difference, which the report has shown."""
    studies = report.studies
    pooled = any(row.pairs > 1 for row in studies.effects or [])
    return [
        Section("effects", "Each setting's effect", _effects(studies.effects or []) if pooled else []),
        Section("scaling", "Scaling", _scaling(studies.scaling or [], brief)),
        Section("loaders", "Workers, pinning and prefetch", _loaders(studies.loaders)),
        Section("link", "Link, buckets and compression", _link(studies.link)),
        Section("differential", "Differential runs", _differential(studies.differential or [], brief)),
        Section("parallel", "DataParallel against DDP", _parallel(studies.parallel)),
    ]


def effect_label(row: SettingEffect) -> str:
    return f"{row.setting}: {wording.value_text(row.before)} to {wording.value_text(row.to)}"


def _effects(effects: list[SettingEffect]) -> list[Block]:
    rows: list[list[Cell]] = []
    for row in effects:
        if not row.applied:
            rows.append([effect_label(row), Text("no effect", "faint"), "", ""])
            continue
        sign = 1 if row.slowdown > 0 else -1
        cause = max(CAUSES, key=lambda name: sign * (row.delta_ms[name] or 0))
        mostly = cause_text(cause) if row.significant is not False and row.basis == "step" else ""
        spread = " to ".join(f"{end:+z.0%}" for end in row.slowdown_range) if row.pairs > 1 else ""
        rows.append([effect_label(row), figures.change(row), spread, mostly])
    key = "The mean change in time over all pairs of configs that differ only in this. A wide range means that "
    key += "the effect depends on the other settings."
    return [Table(["change", "time", "range", "mostly in"], "wrrl", rows), Text(key, "faint")]


def series_label(series: ScalingSeries) -> str:
    given: Settings = {key: value for key, value in series.settings.items() if value is not None}
    return f"{series.kind.capitalize()} scaling" + (f", {wording.assignments(given)}" if given else "")


def _scaling(all_series: list[ScalingSeries], brief: bool) -> list[Block]:
    blocks: list[Block] = []
    shown = all_series[: _MOST_SERIES if brief else None]
    for series in shown:
        fixed = "the global batch" if series.kind == "strong" else "each rank's batch"
        heads: list[str | Text] = ["id", "ranks", "step ms", "epoch s", "speed-up", "of ideal", "ms a step lost"]
        table = Table(heads, "lrrrrrw", [_scaling_row(row) for row in series.rows])
        blocks += [Text(f"{series_label(series)} ({fixed} is fixed)", "strong"), Text(series.summary), table]
    if len(shown) < len(all_series):
        blocks.append(Text(f"{len(all_series) - len(shown)} more series are in the HTML and JSON reports.", "faint"))
    return blocks


def _scaling_row(row: ScalingRow) -> list[Cell]:
    lost = [(ms, cause) for cause, ms in row.lost_ms.items() if abs(ms or 0) >= 0.02 * row.step_ms]
    return [
        row.config,
        str(row.ranks) + (f" on {row.nodes} nodes" if row.nodes > 1 else ""),
        figures.with_margin(row.step_ms, row.step_interval_ms),
        figures.number(row.epoch_s),
        f"{row.speedup:.2f}x",
        figures.percent(row.efficiency),
        ", ".join(f"{cause} {figures.number(ms, row.step_ms)}" for ms, cause in sorted(lost, reverse=True)),
    ]


def _study_table(rows: Sequence[StudyRow], heads: list[str], cells: list[list[Cell]]) -> list[Block]:
    """Each row's id, settings and step, and then these cells."""
    keys = list(rows[0].settings)

    def value(row: StudyRow, key: str) -> Cell:
        text = "-" if row.settings[key] is None else wording.value_text(row.settings[key])
        return Text(f"{text}*", "faint") if key in row.without_effect else text

    table = Table(
        ["id", *(key.split(".", 1)[-1].replace("_", " ") for key in keys), "step ms", *heads],
        "l" + "r" * (len(keys) + 1 + len(heads)),
        [
            [
                row.config,
                *(value(row, key) for key in keys),
                figures.with_margin(row.step_ms, row.step_interval_ms),
                *more,
            ]
            for row, more in zip(rows, cells, strict=True)
        ],
    )
    flagged = any(row.without_effect for row in rows)
    return [table, Text("A value with * had no effect.", "faint")] if flagged else [table]


def _loaders(study: LoaderStudy | None) -> list[Block]:
    if study is None:
        return []
    cells: list[list[Cell]] = [
        [
            figures.number(row.input_ms, row.step_ms),
            figures.size(row.host_peak_bytes),
            figures.size(row.gpu_peak_bytes),
        ]
        for row in study.rows
    ]
    return [Text(study.summary), *_study_table(study.rows, ["input ms", "host peak", "GPU peak"], cells)]


def _link(study: LinkStudy | None) -> list[Block]:
    if study is None:
        return []
    cells: list[list[Cell]] = [
        [
            figures.number(row.network_ms, row.step_ms),
            figures.size(row.payload_bytes_per_step),
            figures.change(row),
        ]
        for row in study.rows
    ]
    key = Text("Time is the change from the first config on the same link.", "faint")
    blocks = [Text(study.summary), *_study_table(study.rows, ["network ms", "payload", "time"], cells)]
    return [*blocks, key] if any(row.slowdown is not None for row in study.rows) else blocks


def check_label(row: DifferentialCheck) -> str:
    return f"{row.config} with {_CHECKS[row.check]} ({row.without})"


def _differential(checks: list[DifferentialCheck], brief: bool) -> list[Block]:
    if not checks:
        return []
    outcomes = {True: "good", False: "bad", None: "faint"}
    rows: list[list[Cell]] = [
        [
            check_label(row),
            figures.with_margin(row.measured_ms, row.measured_interval_ms, row.step_ms),
            figures.number(row.traced_ms, row.step_ms),
            Text(row.summary, outcomes[row.agrees]),  # type: ignore[arg-type]
        ]
        for row in checks[: _MOST_CHECKS if brief else None]
    ]
    causes = {row.check: " + ".join(row.causes) for row in checks}
    key = "Saved is the fall in step time, which needs no tracing. Traced is what the budget charged: "
    key += "; ".join(f"{names} for {_CHECKS[check]}" for check, names in causes.items()) + "."
    key += f" {len(checks) - len(rows)} more are in the HTML and JSON reports." * (len(rows) < len(checks))
    return [Table(["run", "saved ms", "traced ms", ""], "wrrw", rows), Text(key, "faint")]


def _parallel(study: ParallelStudy | None) -> list[Block]:
    if study is None:
        return []
    cells: list[list[Cell]] = [
        [
            str(row.ranks),
            NOT_MEASURED if row.samples_per_step is None else f"{row.samples_per_step:g}",
            figures.number(row.samples_per_s),
            figures.size(row.gpu_reserved_bytes),
        ]
        for row in study.rows
    ]
    heads = ["ranks", "global batch", "samples/s", "GPU peak"]
    return [Text(study.summary), *_study_table(study.rows, heads, cells)]
