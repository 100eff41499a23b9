"""The `config.*` settings: opening the job's configuration file gives its changed copy.

The file keeps its path. So a script finds it however it names it, and includes that are relative to it still work.
"""

import builtins
import functools
import io
import os
from typing import Any

from stallscope.schema import Settings
from stallscope.schema.records import Effect
from stallscope.settings.combine import config_changes

from .effects import EffectLog

_WRITING = frozenset("wax+")


def redirect(copies: dict[str, str], settings: Settings, effects: dict[str, Effect]) -> None:
    """`copies` has the changed copy under each real path of the file."""
    log, keys, copy = EffectLog(settings, effects), list(config_changes(settings)), next(iter(copies.values()))
    log.expect(keys, f"the job did not read {os.path.basename(copy)} with Python's open()")
    plain, names = io.open, {os.path.basename(path) for path in (*copies, copy)}

    def is_config(file: Any) -> bool:
        if not isinstance(file, str | bytes | os.PathLike):
            return False
        return os.path.basename(path := os.fsdecode(file)) in names and os.path.realpath(path) in copies

    @functools.wraps(plain)
    def opening(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if is_config(file) and _WRITING.isdisjoint(mode):
            kwargs["opener"] = lambda _, flags: os.open(copy, flags)
            for key in keys:
                log.applied(key)
        return plain(file, mode, *args, **kwargs)

    builtins.open = io.open = _Unbound(opening)


class _Unbound(functools.partial[Any]):
    """Like the built-in, it does not become a method when a class keeps it as an attribute."""

    def __get__(self, *_: object) -> "_Unbound":
        return self
