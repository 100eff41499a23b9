"""Keeps a probe's failure away from the training: the probe turns itself off, says so, and the call goes on."""

import functools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import is_compiling

from stallscope.schema.facts import Site

from ..recording.session import Session
from ..recording.sites import user_frame

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
RAISED = object()  # given to `after` in place of the result of a call that raised


class Guard:
    """Without an essential probe, time would be charged to the wrong cause, so the trial gets no verdict."""

    def __init__(self, session: Session, name: str, *, essential: bool = True) -> None:
        self.session = session
        self.on = True
        self._name, self._essential = name, essential

    def fail(self, error: Exception) -> None:
        self.on = False
        self.session.recorder.note_failure(f"the {self._name} probe", error, blinding=self._essential)

    def protect(self, action: Callable[..., Any]) -> Callable[..., Any]:
        def protected(*args: Any) -> Any:
            if is_compiling() or not self.on:
                return None
            try:
                return action(*args)
            except Exception as error:
                self.fail(error)
                return None

        return protected

    def around(
        self,
        original: Callable[..., Any],
        before: Callable[[tuple[Any, ...], dict[str, Any]], Any],
        after: Callable[[Any, Any], None],
    ) -> Callable[..., Any]:
        """Wrap a function. `before` returns a token for `after`, or None to let the call pass unobserved."""
        session = self.session

        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not (self.on and session.active):
                return original(*args, **kwargs)
            try:
                token = before(args, kwargs)
            except Exception as error:
                token = None
                self.fail(error)
            if token is None:
                return original(*args, **kwargs)
            result = RAISED
            try:
                result = original(*args, **kwargs)
                return result
            finally:
                try:
                    after(token, result)
                except Exception as error:
                    self.fail(error)

        return observed

    def patch(self, owner: Any, name: str, before: Callable[..., Any], after: Callable[[Any, Any], None]) -> None:
        setattr(owner, name, self.around(getattr(owner, name), before, after))


def call_site() -> Site | None:
    """The innermost line on the stack that is the user's own."""
    frame = user_frame()
    return None if frame is None else {"file": os.path.realpath(frame.f_code.co_filename), "line": frame.f_lineno}


def hide_from_compiler() -> None:
    """Keep torch.compile from compiling the tracer's own functions when it meets them after a graph break."""
    frames: Any = torch._C._dynamo.eval_frame  # private: the public `disable` imports all of dynamo, and breaks graphs
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    for name, module in list(sys.modules.items()):
        if name.startswith("stallscope."):
            for code in _code_objects(vars(module), name):
                frames.set_code_exec_strategy(code, skip)
    # This one calls an optimizer's hooks, and holds no tensor work. Compiled, it would drop those of the tracer.
    frames.set_code_exec_strategy(torch.optim.Optimizer.profile_hook_step(len).__code__, skip)


def _code_objects(namespace: Any, module: str) -> Iterator[types.CodeType]:
    for value in namespace.values():
        if isinstance(value, type) and value.__module__ == module:
            yield from _code_objects(vars(value), module)
        elif isinstance(value, types.FunctionType):
            pending = [value.__code__] if value.__module__ == module else []
            while pending:
                yield (code := pending.pop())
                pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
