"""Replaces a method of tensors, and leaves `torch.Tensor.method` the object that it was.

torch hands that object to `__torch_function__`, and lazy modules and tensor subclasses look it up in tables of their
own. So assigning to `torch.Tensor.to` would break them.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

Method = Callable[..., Any]
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _Replacement:
    def __init__(self, original: Any, method: Method) -> None:
        self.original, self.method = original, method

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        kind = type(tensor)
        # A subclass with a dispatch of its own, such as a fake or a distributed tensor, holds no data itself.
        if kind in _PLAIN or (tensor is not None and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__):
            return MethodType(self.method, tensor)
        return self.original.__get__(tensor, owner)


def replace_method(name: str, wrap: Callable[[Method], Method]) -> Callable[[], None]:
    """`wrap` is given the present method. Returns a function that puts that back."""
    own = name in vars(torch.Tensor)
    original = next(vars(kind)[name] for kind in torch.Tensor.__mro__ if name in vars(kind))
    replacement = _Replacement(original, wrap(original.method if isinstance(original, _Replacement) else original))
    setattr(torch.Tensor, name, replacement)

    def restore() -> None:
        if vars(torch.Tensor).get(name) is not replacement:  # the script has patched it since
            return
        if own:
            setattr(torch.Tensor, name, original)
        else:
            delattr(torch.Tensor, name)

    return restore
