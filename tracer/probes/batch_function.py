"""In a loop with no DataLoader, finds the function that makes the batches, and times it as a loader.

The second step is watched with a profile hook. A batch function is an outermost function of the user's that is called
between the passes, takes no model and no result of one, and returns arrays.
"""

import gc
import inspect
import os
import sys
import types
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch

from stallscope.schema.facts import Loader, Site

from ..recording.timeline import LOSS
from .fetches import Fetches
from .guard import Guard
from .tensors import tensors_in

_NOT_THE_USERS = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)), "<")
_GRAIN = os.path.join("grain", "_src")
_MOST_ITEMS = 64
_UNWRAPPABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class BatchFunctionProbe:
    def __init__(self, guard: Guard, fetches: Fetches) -> None:
        self.guard = guard
        self._fetches = fetches
        self._callers: dict[types.CodeType, set[types.CodeType]] = {}
        self._watching = False

    def install(self) -> None:
        self.guard.session.after_steps(1, self.guard.protect(self._watch))
        self.guard.session.after_steps(2, self.guard.protect(self._adopt))

    def _watch(self) -> None:
        # An iterator's items may be single samples, of which a function makes the batch.
        loaders = [each for each in self.guard.session.record["loaders"] if each["kind"] != "iterator"]
        if not any(each["trains"] or each.get("background_thread") for each in loaders) and sys.getprofile() is None:
            self._watching = True
            sys.setprofile(self._see)

    def _see(self, frame: types.FrameType, event: str, result: Any) -> None:
        if event != "return" or result is None or self.guard.session.timeline.phase > LOSS:
            return
        code = frame.f_code
        if code.co_filename.startswith(_NOT_THE_USERS) or code.co_name.startswith("<") or "numpy" in code.co_filename:
            return
        if _GRAIN in code.co_filename:  # its iterators are timed already
            return
        try:
            if _is_batch(result) and not any(map(_is_model_or_output, frame.f_locals.values())):
                callers = self._callers.setdefault(code, set())
                callers.update(each.f_code for each in _frames_above(frame))
        except Exception as error:
            sys.setprofile(None)
            self.guard.fail(error)

    def _adopt(self) -> None:
        if not self._watching:
            return
        sys.setprofile(None)
        found = {code for code in self._callers if not code.co_flags & _UNWRAPPABLE}
        for code in found:
            if not self._callers[code] & found:
                for function in gc.get_referrers(code):
                    if isinstance(function, types.FunctionType) and function.__code__ is code:
                        self._time(function)

    def _time(self, function: types.FunctionType) -> None:
        code = function.__code__
        site = Site(file=os.path.realpath(code.co_filename), line=code.co_firstlineno)
        facts = Loader(kind="function", dataset=code.co_name, site=site, num_workers=0, batch_size=None)
        source = self._fetches.new_source(facts)
        copy = types.FunctionType(code, function.__globals__, code.co_name, function.__defaults__, function.__closure__)
        copy.__kwdefaults__ = function.__kwdefaults__
        _redirect(function, self.guard.around(copy, lambda *call: self._fetches.begin(source), self._fetches.end))


def _frames_above(frame: types.FrameType) -> list[types.FrameType]:
    return [frame.f_back, *_frames_above(frame.f_back)] if frame.f_back else []


def _is_batch(result: Any) -> bool:
    return _holds_array(result) and not any(each.requires_grad for each in tensors_in(result))


def _holds_array(value: Any, depth: int = 3) -> bool:
    """In lists and dicts at any usual depth: DALI's batch is a list with a dict for each pipeline."""
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return depth > 0 and any(_holds_array(item, depth - 1) for item in islice(items, _MOST_ITEMS))
    return (isinstance(value, torch.Tensor) or type(value).__module__ == "numpy") and getattr(value, "ndim", 0) > 0


def _is_model_or_output(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) or (isinstance(value, torch.Tensor) and value.requires_grad)


def _redirect(function: types.FunctionType, target: Any) -> None:
    """Change the function object itself, since the loop may hold it in a local variable that cannot be replaced."""
    cells = ", ".join(f"cell{index}" for index in range(len(function.__code__.co_freevars)))
    source = (
        f"def outer({cells}):\n"
        f"    def redirected(*args, _stallscope_target, **kwargs):\n"
        f"        return _stallscope_target(*args, **kwargs)\n"
        f"        [{cells}]\n"  # new code must have as many free variables as the function has cells
    )
    (outer,) = (each for each in compile(source, __file__, "exec").co_consts if isinstance(each, types.CodeType))
    (function.__code__,) = (each for each in outer.co_consts if isinstance(each, types.CodeType))
    function.__defaults__, function.__kwdefaults__ = None, {"_stallscope_target": target}
