"""Notes why torch.compile compiles a function again. Its names are private: the public way is a log of text."""

import functools
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stallscope.schema.observed import FailedGuard, Recompiles

from ..recording.sites import source_site
from .guard import Guard

_MOST_FUNCTIONS = 8
_MOST_STEPS = 20
_LONGEST_GUARD = 200  # characters


class RecompileLog:
    def __init__(self, guard: Guard) -> None:
        self.guard, self._session = guard, guard.session
        self._latest: FailedGuard | None = None

    def install(self) -> None:
        """Call it once `torch._dynamo.convert_frame` is imported."""
        compiler = sys.modules["torch._dynamo.convert_frame"]
        self._follow(compiler, "get_and_maybe_log_recompilation_reasons", self._failed)
        self._follow(compiler, "exceeds_recompile_limit", self._checked)

    def add_time(self, span_ns: int) -> None:
        """Of compiling in the measured step that is about to be stored."""
        entry = self._entry
        entry["compile_ns"] = entry.get("compile_ns", 0) + span_ns
        if len(steps := entry.setdefault("steps", [])) < _MOST_STEPS:
            steps.append(self._session.steps_done)

    @property
    def _entry(self) -> Recompiles:
        return self._session.record.setdefault("observed", {}).setdefault("recompiles", {})

    def _follow(self, compiler: ModuleType, name: str, action: Callable[[Any, Any], None]) -> None:
        original = getattr(compiler, name)

        @functools.wraps(original)
        def followed(*args: Any, **kwargs: Any) -> Any:  # the guard's own wrappers do nothing while torch compiles
            result = original(*args, **kwargs)
            try:
                if self.guard.on:
                    action(args, result)
            except Exception as error:
                self.guard.fail(error)
            return result

        setattr(compiler, name, followed)

    def _failed(self, args: tuple[Any, ...], reasons: list[str]) -> None:
        guard = plain_guard(reasons[0]) if reasons else "unknown"
        self._latest = FailedGuard(function=args[1].f_code.co_qualname, site=source_site(), guard=guard, count=1)
        if self._session.steps_done >= self._session.warmup:
            _add(self._entry.setdefault("guards", []), self._latest)

    def _checked(self, args: tuple[Any, ...], result: tuple[bool, str]) -> None:
        latest, self._latest = self._latest, None
        if result[0] and latest:
            _add(self._entry.setdefault("gave_up", []), latest)


def _add(guards: list[FailedGuard], failed: FailedGuard) -> None:
    if known := next((each for each in guards if each["function"] == failed["function"]), None):
        known["guard"], known["count"] = failed["guard"], known["count"] + 1
    elif len(guards) < _MOST_FUNCTIONS:
        guards.append(failed.copy())


def plain_guard(reason: str) -> str:
    """The first line of dynamo's reason, without the compile's id before it and the comment after it."""
    line = re.sub(r"^\S*\d+/\d+\S*: ", "", reason.strip().partition("\n")[0])
    return re.split(r"\s+# ", line)[0][:_LONGEST_GUARD]
