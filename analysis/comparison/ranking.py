"""Sets a sweep's configs against its baseline, and names a winner only where the repeats bear one out."""

from collections.abc import Mapping, Sequence

from ..report.trials import Entry
from . import statistics
from .difference import change_between, changed_settings, costs, difference
from .statistics import Spread

Trials = Mapping[str, Sequence[Entry]]  # by config
_DIAGNOSTIC = {"loader.data": "synthetic", "network.sync": False}  # they measure a cause, and no longer train


def add_differences(configs: list[Entry], trials: Trials) -> None:
    """Give each config its `difference` from the first."""
    for config in configs:
        config["baseline"], config["difference"] = config is configs[0], None
    if not configs or not configs[0]["repeats"]:
        return
    base, others = configs[0], [config for config in configs[1:] if config["repeats"]]
    sweep = _spread(trials)
    changes = [change_between(base, config, trials[base["id"]], trials[config["id"]], sweep) for config in others]
    for config, change, significant in zip(others, changes, statistics.significant(changes), strict=True):
        config["difference"] = difference(base, config, change, False if _alike(base, config) else significant)


def best_config(configs: list[Entry], trials: Trials) -> Entry | None:
    """The fastest config that beats the baseline, and those that cannot be told from it."""
    ran = [config for config in configs if config["repeats"]]
    winners = [
        config
        for config in ran
        if (found := config["difference"]) and found["significant"] and found["slowdown"] < 0
        if not config["failed"] and not any(config["settings"].get(key) == v for key, v in _DIAGNOSTIC.items())
    ]
    if not winners:
        return None
    fastest = min(winners, key=lambda config: config["difference"]["slowdown"])
    best = next(config for config in winners if config is fastest or _alike(config, fastest))
    rivals, sweep = [config for config in winners if config is not best], _spread(trials)
    changes = [change_between(best, rival, trials[best["id"]], trials[rival["id"]], sweep) for rival in rivals]
    apart = statistics.significant(changes)
    return {
        "config": best["id"],
        "settings": best["difference"]["changed"],
        "speedup": 1 / (1 + best["difference"]["slowdown"]),
        "tied_with": [rival["id"] for rival, told in zip(rivals, apart, strict=True) if not told],
    }


def _spread(trials: Trials) -> Spread:
    return Spread.of(*(costs(each, "step") for each in trials.values()))


def _alike(one: Entry, other: Entry) -> bool:
    """They differ only in settings that reached nothing."""
    real, void = changed_settings(one, other)
    return bool(void) and not real
