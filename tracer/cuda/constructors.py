"""Replaces `torch.tensor` and its kin, which copy to the GPU inside C++.

torch keeps tables of these functions by identity, and fills them on first use. They are filled here first, with the
originals. All the names are private: nothing public reaches those tables.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.jit import _builtins
from torch.utils._device import _device_constructors

_NAMES = ("tensor", "as_tensor", "asarray")


def replace_constructors(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """`wrap` is given each function, and returns its replacement. A name that was imported earlier is not reached."""
    _device_constructors()  # for `with torch.device(...)` and `set_default_device`
    for name in _NAMES:
        original = getattr(torch, name)
        operator = _builtins._find_builtin(original)
        replacement = wrap(original)
        replacement.__module__, replacement.__qualname__ = "torch", name  # so that it can be pickled
        if operator is not None:  # for TorchScript
            _builtins._register_builtin(replacement, operator)
        setattr(torch, name, replacement)
