"""Speed-up over ranks, and the time that is lost against ideal, by cause."""

from stallscope.schema.causes import MEANING
from stallscope.schema.report import ConfigReport
from stallscope.schema.studies import ScalingRow, ScalingSeries
from stallscope.settings import shape

from .. import wording
from ..comparison.difference import basis
from ..comparison.repeats import delta
from .sweep import Sweep, row_of

_SHAPE = ("nodes", "ranks_per_node")
_NOTABLE = 0.1  # of the time lost
_NEAR_IDEAL = 0.95


def study(sweep: Sweep) -> list[ScalingSeries]:
    """One series for each combination of the other settings."""
    others = [key for key in sweep.varies(*sweep.keys) if key not in _SHAPE]
    groups = (sorted(group, key=lambda config: config.world_size) for group in sweep.groups(_SHAPE))
    return [_series(sweep, group, others) for group in groups if group[0].world_size < group[-1].world_size]


def _series(sweep: Sweep, configs: list[ConfigReport], others: list[str]) -> ScalingSeries:
    first = configs[0]
    if counted := all(config.samples_per_step for config in configs):
        strong = all(basis(first, config) == "step" for config in configs)
    else:
        strong = "batch.global" in first.settings
    rows = [_row(sweep, first, config, strong, counted) for config in configs]
    summary = _summary(rows[0], rows[-1], configs[-1].repeats)
    if not counted:
        summary += f" Samples were not counted, so the {'global' if strong else 'per-rank'} batch is taken as fixed."
    return ScalingSeries(
        kind="strong" if strong else "weak",
        settings={key: first.settings.get(key) for key in others},
        rows=rows,
        summary=summary,
    )


def _row(sweep: Sweep, first: ConfigReport, config: ConfigReport, strong: bool, counted: bool) -> ScalingRow:
    """Ideally each cause shrinks with a rank's share of the work."""
    ideal_speedup = config.world_size / first.world_size
    work = 1 if strong else ideal_speedup
    if counted and config.samples_per_step and first.samples_per_step:
        work = config.samples_per_step / first.samples_per_step
    scale = work / ideal_speedup
    ideal_ms = first.mean_ms * scale
    efficiency = ideal_ms / config.mean_ms
    ideal_budget = {cause: None if spent is None else spent * scale for cause, spent in first.budget_ms.items()}
    change = sweep.change(first, config)
    interval = None
    if config is not first and change.bounds and change.bounds[0] > 0:
        interval = [efficiency * change.ratio / bound for bound in reversed(change.bounds)]
    return ScalingRow(
        **row_of(config, ()),
        ranks=config.world_size,
        nodes=shape(config.settings)[0],
        speedup=efficiency * ideal_speedup,
        ideal_speedup=ideal_speedup,
        efficiency=efficiency,
        efficiency_interval=interval,
        ideal_step_ms=ideal_ms,
        lost_ms=delta(ideal_budget, config.budget_ms),
        epoch_s=config.epoch_s,
        ideal_epoch_s=config.epoch_s and config.epoch_s * efficiency,
        unsharded=any(finding.kind == "unsharded_loader" for finding in config.findings),
    )


def _summary(first: ScalingRow, last: ScalingRow, repeats: int) -> str:
    by_epoch = first.epoch_s and last.epoch_s and not last.unsharded
    unit, steps = ("An epoch", (last.epoch_s or 0) * 1000 / last.step_ms) if by_epoch else ("A step", 1)

    def time(milliseconds: float) -> str:
        return f"{milliseconds / 1000:.2f} s" if by_epoch and milliseconds < 10_000 else wording.ms(milliseconds)

    began = (first.epoch_s or 0) * 1000 if by_epoch else first.step_ms
    text = f"{unit} takes {time(began)} on {wording.counted(first.ranks, 'rank')} "
    text += f"and {time(last.step_ms * steps)} on {last.ranks}, where the ideal is "
    text += f"{time(last.ideal_step_ms * steps)}: "
    text += f"a speed-up of {last.speedup:.2f}x, {last.efficiency:.0%} of ideal."
    interval, lost = last.efficiency_interval, last.step_ms - last.ideal_step_ms
    if last.efficiency < _NEAR_IDEAL:
        causes = sorted(
            ((ms, cause) for cause, ms in last.lost_ms.items() if ms and ms >= _NOTABLE * lost), reverse=True
        )
        parts = (f"{time(ms * steps)} to {cause} ({_why(cause)})" for ms, cause in causes[:3])
        text += f" Of the {time(lost * steps)} lost: {'; '.join(parts)}." if causes else ""
        text += (
            " The repeats cannot tell this loss from noise."
            if repeats > 1 and (not interval or interval[1] >= 1)
            else ""
        )
    text += " One trial cannot show how much of this is noise." if repeats < 2 else ""
    return text + (" The loader is not sharded, so the ranks repeat each other's work." if last.unsharded else "")


def _why(cause: str) -> str:
    return "work that does not shrink as ranks are added" if cause == "compute" else MEANING[cause]
