"""The measured configs of a sweep, and how to find those that differ in one thing only."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from stallscope.errors import InputError
from stallscope.schema import Settings, Value
from stallscope.settings import as_text, normalise

from ..comparison import statistics
from ..comparison.difference import change_between, changed_settings, costs
from ..comparison.statistics import Change, Spread
from ..report.trials import Entry

INPUT_CAUSES = ("disk_io", "preprocess", "loader_overhead", "input_other")


class Sweep:
    def __init__(self, configs: Sequence[Entry], trials: Mapping[str, Sequence[Entry]]) -> None:
        self.configs = [config for config in configs if config["repeats"]]
        self.trials = trials
        self.spread = Spread.of(*(costs(trials[config["id"]], "step") for config in self.configs))
        self.keys = list(dict.fromkeys(key for config in self.configs for key in config["settings"]))
        self._by_settings = {_identity(config["settings"]): config for config in reversed(self.configs)}

    def values(self, key: str) -> list[Value]:
        """In the order of the sweep, so the baseline's is first."""
        return list(dict.fromkeys(config["settings"].get(key) for config in self.configs))

    def varies(self, *keys: str) -> list[str]:
        return [key for key in keys if len(self.values(key)) > 1]

    def groups(self, free: Collection[str]) -> list[list[Entry]]:
        """Configs that are alike in all but these settings."""
        found = defaultdict(list)
        for config in self.configs:
            found[_identity({key: value for key, value in config["settings"].items() if key not in free})].append(
                config
            )
        return list(found.values())

    def pairs(self, key: str, before: Value, after: Value) -> Iterator[tuple[Entry, Entry]]:
        """Configs that differ only in this change, and in what it makes void."""
        seen = set()
        for own, other, order in ((before, after, 1), (after, before, -1)):
            for config in self.configs:
                if config["settings"].get(key) == own and (partner := self._with(config, key, other)):
                    first, second = (config, partner)[::order]
                    if (first["id"], second["id"]) not in seen:
                        seen.add((first["id"], second["id"]))
                        yield first, second

    def change(self, base: Entry, new: Entry) -> Change:
        return change_between(base, new, self.trials[base["id"]], self.trials[new["id"]], self.spread)

    def significant(self, pairs: Sequence[tuple[Entry, Entry]]) -> list[bool | None]:
        """A pair whose difference in settings reached nothing never differs."""
        told = statistics.significant([self.change(base, new) for base, new in pairs])
        return [False if is_void(*pair) else each for pair, each in zip(pairs, told, strict=True)]

    def _with(self, config: Entry, key: str, value: Value) -> Entry | None:
        wanted = {name: each for name, each in {**config["settings"], key: value}.items() if each is not None}
        found = self._by_settings.get(_identity(wanted))
        if found is None:
            try:
                found = self._by_settings.get(_identity(normalise(wanted)[0]))
            except (InputError, KeyError, ValueError):  # a combination that cannot have been run
                return None
        return found if found and found["settings"].get(key) == value else None


def _identity(settings: Settings) -> str:
    return json.dumps(sorted((key, value) for key, value in settings.items() if value is not None))


def is_void(base: Entry, new: Entry) -> bool:
    real, void = changed_settings(base, new)
    return bool(void) and not real


def spent_ms(config: Entry, *causes: str) -> float | None:
    measured = [config["budget_ms"][cause] for cause in causes if config["budget_ms"][cause] is not None]
    return sum(measured) if measured else None


def row_of(config: Entry, keys: Sequence[str]) -> Entry:
    """What every study's rows begin with."""
    return {
        "config": config["id"],
        "settings": {key: config["settings"].get(key) for key in keys},
        "without_effect": [key for key in keys if not config["effective"].get(key, {"applied": True})["applied"]],
        "step_ms": config["step_ms"],
        "step_interval_ms": config["intervals"]["step_ms"],
        "samples_per_s": config["samples_per_s"],
    }


def named(row: Entry) -> str:
    shown = {key: v for key, v in row["settings"].items() if v is not None and key not in row["without_effect"]}
    settings = ", ".join(f"{key}={as_text(value)}" for key, value in shown.items())
    return f"{row['config']} ({settings})" if settings else row["config"]
