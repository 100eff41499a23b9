"""Each setting's effect: the mean change over all pairs of configs that differ in it alone."""

import math

import numpy as np
import pandas as pd

from stallscope.schema import CAUSES, Value
from stallscope.schema.report import ConfigReport
from stallscope.schema.studies import Basis, SettingEffect

from ..comparison.difference import basis, is_void
from ..comparison.repeats import as_times
from ..comparison.statistics import SMALLEST_EFFECT, Change, Estimate, weighted_sum
from .sweep import Sweep

Pairs = list[tuple[ConfigReport, ConfigReport]]


def study(sweep: Sweep) -> list[SettingEffect]:
    return [_effect(sweep, key, *each) for key in sweep.varies(*sweep.keys) for each in _against_first(sweep, key)]


def _against_first(sweep: Sweep, key: str) -> list[tuple[Value, Value, Pairs]]:
    """A setting that is void in the baseline is compared from its first real value."""
    values = sweep.values(key)
    for place, first in enumerate(values[:2]):
        found = [(first, value, list(sweep.pairs(key, first, value))) for value in values[place + 1 :]]
        if found := [each for each in found if each[2]]:
            return found
    return []


def _effect(sweep: Sweep, key: str, before: Value, after: Value, pairs: Pairs) -> SettingEffect:
    base, new = (
        sweep.repeats.means.loc[[config.id for config in side]].reset_index(drop=True)
        for side in zip(*pairs, strict=True)
    )
    per: Basis = "sample" if any(basis(*pair) == "sample" for pair in pairs) else "step"
    ratios = new["step_ms"] / base["step_ms"]
    if per == "sample":
        ratios = (base["samples_per_s"] / new["samples_per_s"]).fillna(ratios)
    applied = not all(is_void(*pair) for pair in pairs)
    change = sweep.change(*pairs[0]) if len(pairs) == 1 else _mean_change(sweep, pairs, ratios)
    change = change if applied else change.as_noise()
    return SettingEffect(
        setting=key,
        before=before,
        to=after,
        pairs=len(pairs),
        applied=applied,
        basis=per,
        slowdown=change.ratio - 1,
        slowdown_interval=change.slowdown_interval,
        slowdown_range=[ratios.min() - 1, ratios.max() - 1],
        significant=applied and change.significant,
        delta_ms=as_times(new[list(CAUSES)].sub(base[list(CAUSES)], fill_value=0).mean()),
    )


def _mean_change(sweep: Sweep, pairs: Pairs, ratios: pd.Series) -> Change:
    """The geometric mean of the pairs' ratios. Its error counts each config once, however many pairs it is in."""
    ratio = math.exp(np.log(ratios).mean())
    base, new = (pd.Series([config.id for config in side]).value_counts() for side in zip(*pairs, strict=True))
    weights = new.sub(base, fill_value=0) / len(pairs)
    terms = [
        (weight, Estimate.of(np.log(sweep.repeats.costs(config).to_numpy()), sweep.repeats.adaptive))
        for config, weight in weights.items()
    ]
    if not all(estimate.freedom for _, estimate in terms):
        return Change(ratio)
    widening = math.exp(max(weighted_sum(terms).margin, SMALLEST_EFFECT))
    return Change(ratio, (ratio / widening, ratio * widening))
