"""Each setting's effect: the mean change over all pairs of configs that differ in it alone."""

import math
from collections import defaultdict
from statistics import fmean

from stallscope.schema import CAUSES, Value

from ..comparison import statistics
from ..comparison.difference import basis, delta
from ..comparison.statistics import Change
from ..report.trials import Entry
from .sweep import Sweep, is_void

Pairs = list[tuple[Entry, Entry]]


def study(sweep: Sweep) -> list[Entry]:
    found = [(key, *each) for key in sweep.varies(*sweep.keys) for each in _against_first(sweep, key)]
    changes = [_mean_change(sweep, pairs) for *_, pairs in found]
    rows = []
    for (key, before, after, pairs), change, told in zip(found, changes, statistics.significant(changes), strict=True):
        applied = not all(is_void(*pair) for pair in pairs)
        slowdowns = [_ratio(*pair) - 1 for pair in pairs]
        rows.append(
            {
                "setting": key,
                "from": before,
                "to": after,
                "pairs": len(pairs),
                "applied": applied,
                "basis": "sample" if any(basis(*pair) == "sample" for pair in pairs) else "step",
                "slowdown": change.ratio - 1,
                "slowdown_interval": [change.low - 1, change.high - 1] if change.low and change.high else None,
                "slowdown_range": [min(slowdowns), max(slowdowns)],
                "significant": told if applied else False,
                "delta_ms": _mean_delta(pairs),
            }
        )
    return rows


def _against_first(sweep: Sweep, key: str) -> list[tuple[Value, Value, Pairs]]:
    """A setting that is void in the baseline is compared from its first real value."""
    values = sweep.values(key)
    for place, first in enumerate(values[:2]):
        found = [(first, value, list(sweep.pairs(key, first, value))) for value in values[place + 1 :]]
        if found := [each for each in found if each[2]]:
            return found
    return []


def _ratio(base: Entry, new: Entry) -> float:
    per_sample = basis(base, new) == "sample"
    return base["samples_per_s"] / new["samples_per_s"] if per_sample else new["step_ms"] / base["step_ms"]


def _mean_change(sweep: Sweep, pairs: Pairs) -> Change:
    """A contrast of the configs' logarithms. Its error counts each config once, however many pairs it is in."""
    if len(pairs) == 1:
        return sweep.change(*pairs[0])
    ratio = math.exp(fmean(math.log(_ratio(*pair)) for pair in pairs))
    weights: dict[str, float] = defaultdict(float)
    for base, new in pairs:
        weights[base["id"]] -= 1 / len(pairs)
        weights[new["id"]] += 1 / len(pairs)
    repeats = {config["id"]: config["repeats"] for pair in pairs for config in pair}
    squares, freedom = sweep.spread
    if not freedom or max(repeats.values()) < 2:
        return Change(ratio)
    error = max(math.sqrt(squares / freedom * sum(weight**2 / repeats[id] for id, weight in weights.items())), 1e-12)
    widening = math.exp(statistics.critical(freedom) * error)
    return Change(ratio, ratio / widening, ratio * widening, statistics.p_value(freedom, math.log(ratio) / error))


def _mean_delta(pairs: Pairs) -> dict[str, float | None]:
    deltas = [delta(base["budget_ms"], new["budget_ms"]) for base, new in pairs]
    return {
        cause: None if all(each[cause] is None for each in deltas) else fmean(each[cause] or 0 for each in deltas)
        for cause in CAUSES
    }
