"""The record of what became of each setting. A setting counts as missed until it is seen to take effect."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from stallscope.schema import Settings, Value
from stallscope.schema.records import Effect

from ..log import warn

_final_checks: list[Callable[[], None]] = []


def finish() -> None:
    """Settles the effects that the script could have undone. Call it before each write of the rank's record."""
    for check in _final_checks:
        check()


class EffectLog:
    def __init__(self, settings: Settings, effects: dict[str, Effect]) -> None:
        self._settings = dict(settings)
        self._effects = effects

    def __contains__(self, key: str) -> bool:
        return key in self._settings

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._settings))

    def get(self, key: str, default: Any = None) -> Any:
        return self._settings.get(key, default)

    def among(self, *keys: str) -> list[str]:
        return [key for key in keys if key in self]

    def applied(self, key: str, note: str | None = None, value: Value = None) -> None:
        """`value` is what took effect, where that says more than what was asked."""
        if key in self:
            self._effects[key] = Effect(value=self.get(key) if value is None else value, applied=True, note=note)

    def missed(self, key: str, note: str, value: Value = None) -> None:
        """`value` is what held instead, where that is known."""
        if key in self:
            self._effects[key] = Effect(value=value, applied=False, note=note)

    def expect(self, keys: list[str], until_then: str) -> None:
        for key in keys:
            self.missed(key, until_then)

    def turn_off(self, key: str, why: str) -> None:
        if key in self:
            self.missed(key, why)
            del self._settings[key]
            warn(f"{key} has no effect: {why}")

    @contextlib.contextmanager
    def guard(self, *keys: str) -> Iterator[None]:
        """An override that fails is turned off, and training goes on."""
        try:
            yield
        except Exception as error:
            for key in keys:
                self.turn_off(key, f"it failed with {type(error).__name__}: {error}")

    def at_finish(self, key: str, check: Callable[[], None]) -> None:
        def guarded() -> None:
            if key in self:
                with self.guard(key):
                    check()

        _final_checks.append(guarded)
