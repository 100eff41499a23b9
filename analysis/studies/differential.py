"""Runs that take one cost away, as a check on the traced budget that needs nothing but step times."""

from typing import NamedTuple

from stallscope.schema import Value

from .. import wording
from ..comparison.difference import basis, delta
from ..report.trials import Entry
from .sweep import INPUT_CAUSES, Sweep, is_void, spent_ms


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


def study(sweep: Sweep) -> list[Entry]:
    return [
        _row(sweep, check, real, relieved)
        for check in _CHECKS
        for value in sweep.values(check.key)
        if value != check.without
        for real, relieved in sweep.pairs(check.key, value, check.without)
        if _trains(real) and basis(real, relieved) == "step"
    ]


def _trains(config: Entry) -> bool:
    return config["settings"].get("loader.data") != "synthetic" and config["settings"].get("network.sync") is not False


def _row(sweep: Sweep, check: Check, real: Entry, relieved: Entry) -> Entry:
    step, change = real["step_ms"], sweep.change(real, relieved)
    measured, traced = step - relieved["step_ms"], spent_ms(real, *check.causes)
    interval = [step * (1 - change.high), step * (1 - change.low)] if change.low and change.high else None
    slack = max(_OF_COST * abs(measured), _OF_STEP * step)
    effect = relieved["effective"].get(check.key, {"applied": True})
    if is_void(real, relieved) or not effect["applied"] or not real["effective"].get(check.key, effect)["applied"]:
        agrees, summary = None, f"{check.key} had no effect, so nothing was checked."
    elif traced is None:
        agrees, summary = None, "The trace did not measure this."
    elif abs(measured - traced) <= slack:
        agrees, summary = True, "They agree."
    elif interval is None or interval[0] - slack <= traced <= interval[1] + slack:
        agrees, summary = None, "The repeats cannot tell whether they agree."
    else:
        agrees, summary = False, _where_else(check, real, relieved, measured > traced)
    return {
        "check": check.name,
        "config": real["id"],
        "without": relieved["id"],
        "causes": list(check.causes),
        "step_ms": step,
        "measured_ms": measured,
        "measured_interval_ms": interval,
        "traced_ms": traced,
        "agrees": agrees,
        "summary": summary,
    }


def _where_else(check: Check, real: Entry, relieved: Entry, saved_more: bool) -> str:
    """The gap is what other causes did between the two runs, less what remains of the checked ones."""
    moved = {cause: ms or 0 for cause, ms in delta(real["budget_ms"], relieved["budget_ms"]).items()}
    others = {cause: ms for cause, ms in moved.items() if cause not in check.causes}
    cause = (min if saved_more else max)(others, key=lambda name: others[name])
    left = spent_ms(relieved, *check.causes) or 0
    if not saved_more and left > others[cause]:
        return f"They differ: {wording.ms(left)} of it remains in {relieved['id']}."
    moved_by = f"{'also fell' if saved_more else 'rose'} by {wording.ms(abs(others[cause]))}"
    return f"They differ: in {relieved['id']}, {cause} {moved_by}."
