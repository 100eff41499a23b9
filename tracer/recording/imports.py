"""Times the script's imports, and waits for it to import torch: it may set variables that torch reads first."""

import builtins
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from threading import get_ident
from time import perf_counter_ns
from types import ModuleType
from typing import Any

from .session import Session


def after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)  # another watcher may have been first
                execute(module)
                sys.meta_path.remove(self)
                self._action()

            loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def time_imports(session: Session) -> None:
    """Charge import statements to start-up, until the first step begins."""
    original = builtins.__import__
    importing = False

    def timed_import(*args: Any, **kwargs: Any) -> Any:
        nonlocal importing
        if importing or session.begun or get_ident() != session.timeline.thread:
            return original(*args, **kwargs)
        importing, began = True, perf_counter_ns()
        try:
            return original(*args, **kwargs)
        finally:
            importing = False
            if not session.begun:  # else the module trained while it was imported
                session.add_startup("import", perf_counter_ns() - began)

    def restore() -> None:
        if builtins.__import__ is timed_import:
            builtins.__import__ = original

    builtins.__import__ = timed_import
    session.after_steps(0, restore)
