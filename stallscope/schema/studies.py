"""The `studies` block of the report. docs/studies.md says how to read each."""

from typing import Literal

from msgspec import Struct, field

from . import Settings, Value

Interval = list[float]  # the low and the high end, at 95%
Basis = Literal["step", "sample"]


class SettingEffect(Struct, kw_only=True):
    """The mean change over all pairs of configs that differ in this setting alone."""

    setting: str
    before: Value = field(name="from")
    to: Value
    pairs: int
    applied: bool
    basis: Basis
    slowdown: float
    slowdown_interval: Interval | None
    slowdown_range: list[float]
    significant: bool | None
    delta_ms: dict[str, float | None]


class StudyRow(Struct, kw_only=True):
    """One config, with the settings that the study varies."""

    config: str
    settings: Settings
    without_effect: list[str]
    step_ms: float
    step_interval_ms: Interval | None
    samples_per_s: float | None


class ScalingRow(StudyRow, kw_only=True):
    ranks: int
    nodes: int
    speedup: float
    ideal_speedup: float
    efficiency: float
    efficiency_interval: Interval | None
    ideal_step_ms: float
    lost_ms: dict[str, float | None]
    epoch_s: float | None
    ideal_epoch_s: float | None
    unsharded: bool


class ScalingSeries(Struct):
    kind: Literal["strong", "weak"]
    settings: Settings
    rows: list[ScalingRow]
    summary: str


class LoaderRow(StudyRow, kw_only=True):
    input_ms: float | None
    cpu_contention_ms: float | None
    h2d_ms: float | None
    host_peak_bytes: float | None
    shm_peak_bytes: float | None
    gpu_peak_bytes: float | None


class LoaderStudy(Struct):
    rows: list[LoaderRow]
    fastest: str
    leanest: str
    summary: str


class LinkRow(StudyRow, kw_only=True):
    link: str
    network_ms: float | None
    payload_bytes_per_step: float | None
    bus_bits_per_s: float | None
    slowdown: float | None  # against the first config on the same link
    significant: bool | None


class LinkStudy(Struct):
    rows: list[LinkRow]
    summary: str


class DifferentialCheck(Struct, kw_only=True):
    """What the step gained in the config `without` a cost, beside what the budget had charged to it."""

    check: str
    config: str
    without: str
    causes: list[str]
    step_ms: float
    measured_ms: float
    measured_interval_ms: Interval | None
    traced_ms: float | None
    agrees: bool | None
    summary: str


class ParallelRow(StudyRow, kw_only=True):
    mode: Value
    ranks: int
    samples_per_step: float | None
    host_peak_bytes: float | None
    gpu_reserved_bytes: float | None


class ParallelStudy(Struct, kw_only=True):
    rows: list[ParallelRow]
    dp: str
    ddp: str
    speedup: float
    significant: bool | None
    same_global_batch: bool
    on_gpus: bool
    summary: str


class Studies(Struct, kw_only=True):
    """A study is None unless the sweep varies what it needs."""

    effects: list[SettingEffect] | None = None
    scaling: list[ScalingSeries] | None = None
    loaders: LoaderStudy | None = None
    link: LinkStudy | None = None
    differential: list[DifferentialCheck] | None = None
    parallel: ParallelStudy | None = None
