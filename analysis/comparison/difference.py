"""The difference between two configs, charged to causes."""

from collections.abc import Sequence
from typing import Any

from stallscope.schema import Settings

from .. import wording
from ..attribution.verdict import MEANING
from ..report.configs import usable
from ..report.trials import Entry
from . import statistics
from .statistics import Change, Spread

_SAME_WORK = 0.02  # steps whose sample counts differ by less do the same work
_OFF_WHEN_VOID = ("memory.pin", "memory.non_blocking")  # switches: one that could not be turned on was off already


def basis(base: Entry, new: Entry) -> str:
    """Steps of different sizes are compared by their time per sample."""
    before, after = base["samples_per_step"], new["samples_per_step"]
    return "sample" if before and after and abs(after / before - 1) > _SAME_WORK else "step"


def costs(trials: Sequence[Entry], per: str) -> list[float]:
    return [trial["step_ms"] / ((trial["samples_per_step"] or 1) if per == "sample" else 1) for trial in usable(trials)]


def change_between(
    base: Entry, new: Entry, base_trials: Sequence[Entry], new_trials: Sequence[Entry], sweep: Spread | None = None
) -> Change:
    per = basis(base, new)
    return statistics.change(costs(base_trials, per), costs(new_trials, per), sweep)


def changed_settings(base: Entry, new: Entry) -> tuple[Settings, Settings]:
    """The new values that differ: those that took effect, and those that reached nothing."""
    real: Settings = {}
    void: Settings = {}
    for key in base["settings"] | new["settings"]:
        if base["settings"].get(key) != new["settings"].get(key):
            before, after = (each["effective"].get(key, {"applied": None})["applied"] for each in (base, new))
            reached_nothing = after is False or (before is False and key in _OFF_WHEN_VOID)
            (void if reached_nothing else real)[key] = new["settings"].get(key)
    return real, void


def delta(base: dict[str, Any] | None, new: dict[str, Any] | None) -> dict[str, float | None]:
    """New minus base. What only one side measured counts as 0 on the other, so that the parts add up."""
    base, new = base or {}, new or {}
    pairs = {key: (base.get(key), new.get(key)) for key in base | new}
    return {key: None if a is None and b is None else (b or 0) - (a or 0) for key, (a, b) in pairs.items()}


def _memory_delta(base: dict[str, Any], new: dict[str, Any]) -> dict[str, float | None]:
    return {key: None if None in (base.get(key), new.get(key)) else new[key] - base[key] for key in base | new}


def difference(base: Entry, new: Entry, change: Change, significant: bool | None) -> Entry:
    real, void = changed_settings(base, new)
    entry = {
        "step_ms": {"base": base["step_ms"], "new": new["step_ms"]},
        "samples_per_s": {"base": base["samples_per_s"], "new": new["samples_per_s"]},
        "delta_ms": delta(base["budget_ms"], new["budget_ms"]),
        "startup_delta_ms": delta(base["startup_ms"], new["startup_ms"]),
        "cuda_startup_delta_ms": delta(base["cuda_startup_ms"], new["cuda_startup_ms"]),
        "memory_delta_bytes": _memory_delta(base["memory"] or {}, new["memory"] or {}),
        "basis": basis(base, new),
        "slowdown": change.ratio - 1,
        "slowdown_interval": None if change.low is None or change.high is None else [change.low - 1, change.high - 1],
        "significant": significant,
        "changed": real,
        "without_effect": void,
    }
    return entry | {"summary": _summary(entry)}


def _summary(entry: Entry) -> str:
    slowdown, steps = entry["slowdown"], entry["step_ms"]
    amount = f"{abs(slowdown):.0%} {'more' if slowdown > 0 else 'less'} time per {entry['basis']}"
    if entry["without_effect"] and not entry["changed"] and entry["significant"] is False:
        return f"No difference: {', '.join(entry['without_effect'])} had no effect."
    if entry["significant"] is False:
        return f"No difference that the repeats can tell from noise (measured: {amount})."
    sign = 1 if steps["new"] > steps["base"] else -1
    cause = max(entry["delta_ms"], key=lambda name: sign * (entry["delta_ms"][name] or 0))
    moved = f"{'+' if sign > 0 else '-'}{wording.ms(abs(entry['delta_ms'][cause] or 0))}"
    text = f"{amount}. The step went from {wording.ms(steps['base'])} to {wording.ms(steps['new'])}, "
    text += f"most of all in {cause} ({moved}: {MEANING[cause]})."
    return text if entry["significant"] else f"{text} There are too few repeats to tell this from noise."
