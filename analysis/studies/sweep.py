"""The measured configs of a sweep, and how to find those that differ in one thing only."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from msgspec.structs import asdict

from stallscope.errors import InputError
from stallscope.schema import Settings, Value
from stallscope.schema.report import ConfigReport
from stallscope.schema.studies import StudyRow
from stallscope.settings import as_text, normalise

from ..comparison.difference import change_between
from ..comparison.repeats import Repeats
from ..comparison.statistics import Change

INPUT_CAUSES = ("disk_io", "preprocess", "loader_overhead", "input_other")


class Sweep:
    def __init__(self, configs: Sequence[ConfigReport], repeats: Repeats) -> None:
        self.configs = [config for config in configs if config.repeats]
        self.repeats = repeats
        self.keys = list(dict.fromkeys(key for config in self.configs for key in config.settings))
        self._by_settings = {_identity(config.settings): config for config in reversed(self.configs)}

    def values(self, key: str) -> list[Value]:
        """In the order of the sweep, so the baseline's is first."""
        return list(dict.fromkeys(config.settings.get(key) for config in self.configs))

    def varies(self, *keys: str) -> list[str]:
        return [key for key in keys if len(self.values(key)) > 1]

    def groups(self, free: Collection[str]) -> list[list[ConfigReport]]:
        """Configs that are alike in all but these settings."""
        found = defaultdict(list)
        for config in self.configs:
            found[_identity({key: value for key, value in config.settings.items() if key not in free})].append(config)
        return list(found.values())

    def pairs(self, key: str, before: Value, after: Value) -> Iterator[tuple[ConfigReport, ConfigReport]]:
        """Configs that differ only in this change, and in what it makes void."""
        seen = set()
        for own, other, order in ((before, after, 1), (after, before, -1)):
            for config in self.configs:
                if config.settings.get(key) == own and (partner := self._with(config, key, other)):
                    first, second = (config, partner)[::order]
                    if (first.id, second.id) not in seen:
                        seen.add((first.id, second.id))
                        yield first, second

    def change(self, base: ConfigReport, new: ConfigReport) -> Change:
        return change_between(base, new, self.repeats)

    def _with(self, config: ConfigReport, key: str, value: Value) -> ConfigReport | None:
        wanted: Settings = {name: each for name, each in {**config.settings, key: value}.items() if each is not None}
        found = self._by_settings.get(_identity(wanted))
        if found is None:
            try:
                found = self._by_settings.get(_identity(normalise(wanted)[0]))
            except (InputError, KeyError, ValueError):  # a combination that cannot have been run
                return None
        return found if found and found.settings.get(key) == value else None


def _identity(settings: Settings) -> str:
    return json.dumps(sorted((key, value) for key, value in settings.items() if value is not None))


def row_of(config: ConfigReport, keys: Sequence[str]) -> dict[str, Any]:
    """The fields that every study's rows begin with. `keys` are the settings that the study varies."""
    row = StudyRow(
        config=config.id,
        settings={key: config.settings.get(key) for key in keys},
        without_effect=[key for key in keys if key in config.void_settings],
        step_ms=config.mean_ms,
        step_interval_ms=config.intervals.step_ms,
        samples_per_s=config.samples_per_s,
    )
    return asdict(row)


def named(row: StudyRow, hidden: str | None = None) -> str:
    left_out = (*row.without_effect, hidden)
    shown = {key: value for key, value in row.settings.items() if value is not None and key not in left_out}
    settings = ", ".join(f"{key}={as_text(value)}" for key, value in shown.items())
    return f"{row.config} ({settings})" if settings else row.config
