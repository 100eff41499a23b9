"""A report as JSON that any parser accepts, without the digits that are only the arithmetic's noise."""

import json
import math
from typing import Any

import msgspec
import numpy as np

from ..report.plain import to_builtins

_VERBATIM = ("settings", "effective", "changed", "without_effect", "args")  # the user's numbers are not rounded


def render(result: msgspec.Struct) -> str:
    return json.dumps(plain(to_builtins(result)), indent=1, allow_nan=False) + "\n"


def plain(value: Any, rounding: bool = True) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        return round(value, 4 if abs(value) >= 1 else 6) + 0.0 if rounding else value
    if isinstance(value, dict):
        return _adding_up({str(key): plain(each, rounding and key not in _VERBATIM) for key, each in value.items()})
    return [plain(each, rounding) for each in value] if isinstance(value, list | tuple) else value


def _adding_up(entry: dict[str, Any]) -> dict[str, Any]:
    """`unexplained` is the remainder, so it also takes up the rounding."""
    step = entry.get("step_ms")
    if isinstance(step, float):
        _settle(entry.get("budget_ms"), step)
    elif isinstance(step, dict) and step.get("base") and step.get("new"):
        _settle(entry.get("delta_ms"), step["new"] - step["base"])
    return entry


def _settle(causes: dict[str, Any] | None, whole: float) -> None:
    if causes and isinstance(causes.get("unexplained"), float):
        left = whole - sum(spent or 0 for spent in causes.values())
        if abs(left) < 1e-3:
            causes["unexplained"] = round(causes["unexplained"] + left, 6) + 0.0
