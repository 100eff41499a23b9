"""Finds the models that the loop calls, and times their forward passes.

Classes are patched, not instances: a hook on a model would be copied and pickled with it.
"""

from collections.abc import Callable
from threading import get_ident
from typing import Any
from weakref import WeakSet

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ..recording.timeline import FORWARD, HOST, INPUT_ELEMENTS, LOSS, OPTIMIZER
from .fetches import Fetches
from .guard import Guard
from .shapes import InputShapes
from .tensors import leading_size, tensors_in


class ForwardProbe:
    def __init__(self, guard: Guard, fetches: Fetches) -> None:
        self.guard = guard
        self.batches_counted_samples = fetches.counted_samples
        self.wrappers: WeakSet[DistributedDataParallel] = WeakSet()
        self.input_rows = 0  # of the first training pass since the last backward pass
        self._session, self._timeline = guard.session, guard.session.timeline
        self._shapes = InputShapes(guard.session.record)
        self._patched: WeakSet[type] = WeakSet([DistributedDataParallel])  # a class holds its script's globals
        self._trained: WeakSet[Module] = WeakSet()
        self._plain_call = Module.__call__

    def install(self) -> None:
        self._discovering = self.guard.around(self._plain_call, self._discover, self._discovered)
        Module.__call__ = self._discovering  # type: ignore[method-assign]
        self._searching = True
        self._session.after_steps(1, self.end_search)

    def end_search(self) -> None:
        self._searching = False
        if Module.__call__ is self._discovering:
            Module.__call__ = self._plain_call  # type: ignore[method-assign]

    def _discover(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = args[0]
        if not self._is_outermost() or next(module.parameters(), None) is None:
            return None
        self._patch_class(type(module))
        token = self.entering(args, kwargs)
        # compiled code inside the model must not see the patch come and go
        Module.__call__ = self._plain_call  # type: ignore[method-assign]
        return token

    def _discovered(self, token: Any, result: Any) -> None:
        if self._searching:
            Module.__call__ = self._discovering  # type: ignore[method-assign]
        self.left(token, result)

    def _patch_class(self, kind: type) -> None:
        if kind in self._patched or issubclass(kind, DistributedDataParallel):
            return
        self._patched.add(kind)

        def inherited_call(module: Any, *args: Any, **kwargs: Any) -> Any:
            return super(kind, module).__call__(*args, **kwargs)  # type: ignore[misc]

        own = vars(kind).get("__call__", inherited_call)
        kind.__call__ = self.guard.around(own, self.entering, self.left)  # type: ignore[method-assign]

    def _is_outermost(self) -> bool:
        return self._timeline.phase in (HOST, LOSS, OPTIMIZER) and get_ident() == self._timeline.thread

    def entering(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_outermost():
            return None
        module, session = args[0], self._session
        session.proceed()
        resumed = self._timeline.switch(FORWARD)
        known = module in self._trained
        if torch.is_grad_enabled() and (module.training or not known):
            if module.training and not known:
                self._trained.update(_unwrapped(module))
            session.validation.training()
            inputs = tensors_in((args[1:], kwargs))
            self._timeline.totals[INPUT_ELEMENTS] += self._shapes.count(inputs)
            if not self.input_rows and not self.batches_counted_samples():
                self.input_rows = leading_size(inputs)
            return resumed, None
        session.validation.inferring()
        return resumed, known and not module.training

    def left(self, token: Any, result: Any) -> None:
        resumed, trained_model_in_eval_mode = token
        self._timeline.switch(LOSS if resumed == HOST and trained_model_in_eval_mode is None else resumed)
        if trained_model_in_eval_mode is not None:
            self._session.validation.inferred(trained_model_in_eval_mode=trained_model_in_eval_mode)

    def timed_graph(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """A compiled function may hold the whole model, which then is never called as a module."""

        def run(*args: Any, **kwargs: Any) -> Any:  # has none of the graph's attributes, by which torch would unwrap it
            return graph(*args, **kwargs)

        return self.guard.around(run, self._entering_graph, self._left_graph)

    def _entering_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        if self._timeline.phase > LOSS or get_ident() != self._timeline.thread:
            return None
        self._session.proceed()
        resumed = self._timeline.switch(FORWARD)
        self._session.validation.inferring()
        return resumed

    def _left_graph(self, resumed: int, result: Any) -> None:
        trains = any(tensor.requires_grad for tensor in tensors_in(result))
        self._timeline.switch(LOSS if trains else resumed)
        if trains:
            self._session.validation.training()
        else:
            self._session.validation.inferred(trained_model_in_eval_mode=False)

    def time_wrapped(self, wrapper: DistributedDataParallel) -> None:
        """Time the model inside a wrapper too, where the script calls it directly."""
        self.wrappers.add(wrapper)
        self._patch_class(type(_unwrapped(wrapper)[-1]))


def _unwrapped(module: Module) -> list[Module]:
    """The module, and those that DDP, DataParallel or torch.compile wrapped to make it."""
    inner = module._modules.get("module", module._modules.get("_orig_mod"))  # `or` would call the model's __len__
    return [module] if inner is None else [module, *_unwrapped(inner)]
