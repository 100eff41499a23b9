"""The settings of DistributedDataParallel: its buckets, and what it sends."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.nn.parallel import DistributedDataParallel

from stallscope.units import parse_size

from .effects import EffectLog

_BUCKET_KEYS = ("network.bucket_size", "memory.gradient_as_bucket_view")
_HOOK_KEYS = ("network.sync", "network.compression")
_COMPRESSORS = {"fp16": default_hooks.fp16_compress_hook, "bf16": default_hooks.bf16_compress_hook}


def keys(log: EffectLog) -> list[str]:
    return log.among(*_BUCKET_KEYS, *_HOOK_KEYS)


def install(log: EffectLog) -> None:
    log.expect(keys(log), "the script made no DistributedDataParallel model")
    construct = DistributedDataParallel.__init__
    signature = inspect.signature(construct)
    hooks = _Hooks(log) if log.among(*_HOOK_KEYS) else None

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        with log.guard(*_BUCKET_KEYS):
            call = signature.bind(self, *args, **kwargs)
            _set_buckets(log, call.arguments)
            args, kwargs = call.args[1:], call.kwargs
        construct(self, *args, **kwargs)
        for key in _BUCKET_KEYS:
            log.applied(key)
        if hooks:
            with log.guard(*_HOOK_KEYS):
                hooks.attach(self)

    DistributedDataParallel.__init__ = __init__  # type: ignore[method-assign]


def _set_buckets(log: EffectLog, arguments: dict[str, Any]) -> None:
    if "network.bucket_size" in log:
        arguments["bucket_cap_mb"] = parse_size(log.get("network.bucket_size")) / 2**20
        arguments.pop("bucket_cap_mb_list", None)
    if "memory.gradient_as_bucket_view" in log:
        arguments["gradient_as_bucket_view"] = log.get("memory.gradient_as_bucket_view")


@dataclass
class _Slot:
    """A model takes one comm hook and never gives it up, so ours calls whatever is in here."""

    hook: Callable[..., Any]
    state: Any


def _call_slot(slot: _Slot, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return slot.hook(slot.state, bucket)


class _Hooks:
    """Gives each model our comm hook, and hands its place over if the script brings its own.

    Private names: `_comm_hooks` is the only record of a model's hook, `_check_comm_hook` keeps torch's own errors
    for a bad one, `_set_comm_hook_name` keeps DDP's log true, and `_use_python_reducer` hands hooks no bucket.
    """

    def __init__(self, log: EffectLog) -> None:
        self._log = log
        self._register = register = DistributedDataParallel.register_comm_hook
        register_builtin = DistributedDataParallel._register_builtin_comm_hook
        get_state = DistributedDataParallel.__getstate__

        @functools.wraps(register)
        def register_comm_hook(model: Any, state: object, hook: Callable[..., Any]) -> None:
            if not self._hand_over(model, state, hook):
                register(model, state, hook)

        @functools.wraps(register_builtin)
        def _register_builtin_comm_hook(model: Any, comm_hook_type: Any) -> None:
            compresses = comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
            hook = default_hooks.fp16_compress_hook if compresses else default_hooks.allreduce_hook
            if not self._hand_over(model, model.process_group, hook):
                register_builtin(model, comm_hook_type)

        @functools.wraps(get_state)
        def __getstate__(model: Any) -> dict[str, Any]:  # a pickled model must load where stallscope is not installed
            return {
                **get_state(model),
                "_comm_hooks": [pair for pair in model._comm_hooks if pair[0] is not _call_slot],
            }

        DistributedDataParallel.__getstate__ = __getstate__  # type: ignore[method-assign]
        DistributedDataParallel.register_comm_hook = register_comm_hook  # type: ignore[assignment]
        DistributedDataParallel._register_builtin_comm_hook = _register_builtin_comm_hook  # type: ignore[method-assign]

    def attach(self, model: Any) -> None:
        log = self._log
        if model._comm_hooks:
            self._give_way(model._comm_hooks[0][0])
            return
        if model.process_group.size() == 1:
            log.expect(log.among(*_HOOK_KEYS), "one rank sends no gradients")
            return
        silent = log.get("network.sync") is False
        if silent and model._use_python_reducer:
            log.turn_off("network.sync", "the compiled Python reducer sends the gradients itself")
            return
        if hook := debugging_hooks.noop_hook if silent else _COMPRESSORS.get(log.get("network.compression")):
            group = None if model.process_group is dist.group.WORLD else model.process_group  # None can be pickled
            self._register(model, _Slot(hook, group), _call_slot)
            model.logger._set_comm_hook_name(hook.__qualname__)
        for key in _HOOK_KEYS:
            log.applied(key)
        if silent:
            log.missed("network.compression", "network.sync is false, so no gradients are sent")

    def _hand_over(self, model: Any, state: object, hook: Callable[..., Any]) -> bool:
        """False where the model has no hook of ours to replace."""
        model._check_comm_hook(hook)
        self._give_way(hook)
        slot = next((slot for _, slot in model._comm_hooks if isinstance(slot, _Slot)), None)
        if slot is None:
            return False
        slot.hook, slot.state = hook, state
        model._comm_hooks[:] = [(hook, state)]
        model.logger._set_comm_hook_name(hook.__qualname__)
        return True

    def _give_way(self, hook: Callable[..., Any]) -> None:
        note = f"the script has a comm hook of its own, {hook.__qualname__}, and a model takes only one"
        self._log.missed("network.compression", note)
        if self._log.get("network.sync") is False:
            self._log.missed("network.sync", note, True)
