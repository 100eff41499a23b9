"""`memory.non_blocking`. Only copies to a GPU change: a non-blocking copy back would be read before it had landed."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..probes.methods import replace_method
from .effects import EffectLog

_KEY = "memory.non_blocking"


def keys(log: EffectLog) -> list[str]:
    return log.among(_KEY)


def install(log: EffectLog) -> None:
    log.missed(_KEY, "nothing was copied to a GPU")
    if torch.backends.cuda.is_built():  # `is_available` would start the driver ahead of the script
        replace_method("to", lambda copy: overridden(log, copy, goes_to_gpu))
        replace_method("cuda", lambda copy: overridden(log, copy, lambda *_: True))


def goes_to_gpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether these arguments of `Tensor.to` name a GPU."""
    target = args[0] if args else kwargs.get("device", kwargs.get("other"))
    if isinstance(target, torch.Tensor):
        return target.is_cuda
    return type(target) is int or (isinstance(target, str | torch.device) and str(target).startswith("cuda"))


def overridden(log: EffectLog, copy: Callable[..., Any], to_gpu: Callable[..., bool]) -> Callable[..., Any]:
    wanted = log.get(_KEY)
    seen = False

    @functools.wraps(copy)
    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal seen
        if type(self) is not torch.Tensor or not self.is_cpu or not to_gpu(args, kwargs):
            return copy(self, *args, **kwargs)
        if not seen:
            seen = True
            log.applied(_KEY)
        place = next((place for place, arg in enumerate(args) if isinstance(arg, bool)), None)
        if place is None:
            return copy(self, *args, **{**kwargs, "non_blocking": wanted})
        return copy(self, *args[:place], wanted, *args[place + 1 :], **kwargs)

    return method
