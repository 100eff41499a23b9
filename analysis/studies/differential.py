"""Runs that take one cost away, as a check on the traced budget that needs nothing but step times."""

from typing import NamedTuple

from stallscope.schema import Value
from stallscope.schema.report import ConfigReport, total
from stallscope.schema.studies import DifferentialCheck

from .. import wording
from ..comparison.difference import basis, is_void
from ..comparison.ranking import trains
from ..comparison.repeats import delta
from .sweep import INPUT_CAUSES, Sweep


class Check(NamedTuple):
    name: str
    key: str
    without: Value
    causes: tuple[str, ...]


_CHECKS = (
    Check("input", "loader.data", "synthetic", INPUT_CAUSES),
    Check("storage", "storage.cache", "warm", ("disk_io",)),
    Check("communication", "network.sync", False, ("network", "straggler")),  # with no traffic, no rank waits
)
_OF_COST, _OF_STEP = 0.15, 0.05  # how far apart the two may be, and still agree


def study(sweep: Sweep) -> list[DifferentialCheck]:
    return [
        _row(sweep, check, real, relieved)
        for check in _CHECKS
        for value in sweep.values(check.key)
        if value != check.without
        for real, relieved in sweep.pairs(check.key, value, check.without)
        if trains(real) and basis(real, relieved) == "step"
    ]


def _row(sweep: Sweep, check: Check, real: ConfigReport, relieved: ConfigReport) -> DifferentialCheck:
    step, change = real.mean_ms, sweep.change(real, relieved)
    measured, traced = step - relieved.mean_ms, total(real.budget_ms, check.causes)
    interval = change.bounds and [step * (1 - bound) for bound in reversed(change.bounds)]
    slack = max(_OF_COST * abs(measured), _OF_STEP * step)
    if is_void(real, relieved) or check.key in real.void_settings + relieved.void_settings:
        agrees, summary = None, f"{check.key} had no effect, so nothing was checked."
    elif traced is None:
        agrees, summary = None, "The trace did not measure this."
    elif abs(measured - traced) <= slack:
        agrees, summary = True, "They agree."
    elif interval is None or interval[0] - slack <= traced <= interval[1] + slack:
        agrees, summary = None, "The repeats cannot tell whether they agree."
    else:
        agrees, summary = False, _where_else(check, real, relieved, measured > traced)
    return DifferentialCheck(
        check=check.name,
        config=real.id,
        without=relieved.id,
        causes=list(check.causes),
        step_ms=step,
        measured_ms=measured,
        measured_interval_ms=interval,
        traced_ms=traced,
        agrees=agrees,
        summary=summary,
    )


def _where_else(check: Check, real: ConfigReport, relieved: ConfigReport, saved_more: bool) -> str:
    """The gap is what other causes did between the two runs, less what remains of the checked ones."""
    moved = {cause: ms or 0 for cause, ms in delta(real.budget_ms, relieved.budget_ms).items()}
    others = {cause: ms for cause, ms in moved.items() if cause not in check.causes}
    cause = (min if saved_more else max)(others, key=lambda name: others[name])
    left = total(relieved.budget_ms, check.causes) or 0
    if not saved_more and left > others[cause]:
        return f"They differ: {wording.ms(left)} of it remains in {relieved.id}."
    moved_by = f"{'also fell' if saved_more else 'rose'} by {wording.ms(abs(others[cause]))}"
    return f"They differ: in {relieved.id}, {cause} {moved_by}."
