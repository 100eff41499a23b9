"""`compute.fused_optimizer`."""

import functools
import inspect
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .effects import EffectLog
from .steps import NO_STEP

_KEY = "compute.fused_optimizer"


def keys(log: EffectLog) -> list[str]:
    return log.among(_KEY)


def install(log: EffectLog) -> None:
    wanted, reached = log.get(_KEY), False
    for kind in vars(torch.optim).values():
        if isinstance(kind, type) and "__init__" in vars(kind) and "fused" in inspect.signature(kind).parameters:
            _patch(log, kind)

    def stepping(optimizer: Any, args: Any, kwargs: Any) -> None:
        nonlocal reached
        if reached:
            return
        name, groups = type(optimizer).__name__, optimizer.param_groups
        if reached := all("fused" in group and bool(group["fused"]) == wanted for group in groups):
            log.applied(_KEY, name)
        else:
            log.missed(_KEY, f"{name} has no fused kernel, or its options rule that out, or a checkpoint reset them")

    log.missed(_KEY, NO_STEP)
    register_optimizer_step_pre_hook(stepping)


def _patch(log: EffectLog, kind: Any) -> None:
    construct, wanted = kind.__init__, log.get(_KEY)
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def __init__(*args: Any, **kwargs: Any) -> None:
        with log.guard(_KEY):
            call = signature.bind(*args, **kwargs)
            if not (wanted and call.arguments.get("differentiable")):
                call.arguments |= {"fused": True, "foreach": None} if wanted else {"fused": None}
            args, kwargs = call.args, call.kwargs
        construct(*args, **kwargs)

    kind.__init__ = __init__
