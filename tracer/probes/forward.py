"""Finds the models that the loop calls, and times their forward passes.

Classes are patched, not instances: a hook on a model would be copied and pickled with it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from stallscope.schema.facts import Model

from ..recording.timeline import FORWARD, HOST, LOSS, OPTIMIZER
from .guard import RAISED, Guard, call_site
from .tensors import leading_size, size_bytes, tensors_in


@dataclass(eq=False)
class Replica:
    """A model under DDP. `facts` is its entry in the rank's record."""

    facts: Model
    group: str
    unsent: bool = False  # its latest forward pass asked for gradients to be reduced, and that is still to come


class ForwardProbe:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.replicas: WeakKeyDictionary[DistributedDataParallel, Replica] = WeakKeyDictionary()
        self.syncing: list[Replica] = []  # those whose latest forward pass asked for gradients to be reduced
        self.input_rows = 0  # of the first training pass since the last backward pass
        self._session, self._timeline = guard.session, guard.session.timeline
        self._patched: WeakSet[type] = WeakSet([DistributedDataParallel])  # a class holds its script's globals
        self._trained: WeakSet[Module] = WeakSet()
        self._plain_call = Module.__call__

    def install(self) -> None:
        self.guard.patch(DistributedDataParallel, "__init__", self._wrapping, self._wrapped)
        self.guard.patch(DistributedDataParallel, "forward", self._entering_replica, self._left)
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
        token = self._entering(args, kwargs)
        # compiled code inside the model must not see the patch come and go
        Module.__call__ = self._plain_call  # type: ignore[method-assign]
        return token

    def _discovered(self, token: Any, result: Any) -> None:
        if self._searching:
            Module.__call__ = self._discovering  # type: ignore[method-assign]
        self._left(token, result)

    def _patch_class(self, kind: type) -> None:
        if kind in self._patched or issubclass(kind, DistributedDataParallel):
            return
        self._patched.add(kind)

        def inherited_call(module: Any, *args: Any, **kwargs: Any) -> Any:
            return super(kind, module).__call__(*args, **kwargs)  # type: ignore[misc]

        own = vars(kind).get("__call__", inherited_call)
        kind.__call__ = self.guard.around(own, self._entering, self._left)  # type: ignore[method-assign]

    def _is_outermost(self) -> bool:
        return self._timeline.phase in (HOST, LOSS, OPTIMIZER) and get_ident() == self._timeline.thread

    def _entering(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
            if not self.input_rows and not self._timeline.batches:
                self.input_rows = leading_size(tensors_in((args[1:], kwargs)))
            return resumed, None
        session.validation.inferring()
        return resumed, known and not module.training

    def _left(self, token: Any, result: Any) -> None:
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

    def _entering_replica(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = args[0]
        if torch.is_grad_enabled() and (replica := self.replicas.get(model)) is not None:
            replica.unsent = model.require_backward_grad_sync and replica.facts["group_size"] > 1
            if replica.unsent != (replica in self.syncing):
                (self.syncing.append if replica.unsent else self.syncing.remove)(replica)
        return self._entering(args, kwargs)

    def _wrapping(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[0], call_site()

    def _wrapped(self, token: Any, result: Any) -> None:
        model, site = token
        if result is RAISED:
            return
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        facts: Model = {
            "model": type(model.module).__name__,
            "site": site,
            "group_size": model.process_group.size(),
            "gradient_bytes": size_bytes(trained),
            "buffer_bytes": size_bytes(list(model.buffers())) if model.broadcast_buffers else 0,
            "bucket_cap_bytes": model.bucket_bytes_cap,
            "find_unused_parameters": bool(model.find_unused_parameters),
            "sync_batch_norms": sum(isinstance(each, torch.nn.SyncBatchNorm) for each in model.modules()),
        }
        self._session.record["models"].append(facts)
        self.replicas[model] = Replica(facts, model.process_group.group_name)
        self.syncing = [replica for replica in self.replicas.values() if replica in self.syncing]  # drop the dead
        self._patch_class(type(_unwrapped(model)[-1]))  # validation often calls the bare model


def _unwrapped(module: Module) -> list[Module]:
    """The module, and those that DDP, DataParallel or torch.compile wrapped to make it."""
    inner = module._modules.get("module", module._modules.get("_orig_mod"))  # `or` would call the model's __len__
    return [module] if inner is None else [module, *_unwrapped(inner)]
