"""Finds the tensors in a batch, however it is nested."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from torch import Tensor

_MOST_ITEMS = 64
_MOST_COUNTED = 100_000
_SEQUENCES = (list, tuple)


def tensors_in(value: Any, depth: int = 3) -> list[Tensor]:
    if not isinstance(value, _SEQUENCES):
        if isinstance(value, Tensor):
            return [value]
        value = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        value = list(islice(value.values(), _MOST_ITEMS))
    found: list[Tensor] = []
    for item in value[:_MOST_ITEMS]:
        if isinstance(item, Tensor):
            found.append(item)
        elif depth:
            found += tensors_in(item, depth - 1)
    return found


def count_storages(batch: Any) -> int:
    """How many separate blocks of memory a batch's tensors lie in. A worker shares each through a file of its own."""
    storages: set[int] = set()
    seen: set[int] = set()
    pending = [batch]
    while pending and len(seen) < _MOST_COUNTED:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            storages.add(id(item if item._base is None else item._base))
        elif isinstance(item, _SEQUENCES):
            pending += item
        elif not callable(item):
            pending += (item if isinstance(item, Mapping) else getattr(item, "__dict__", {})).values()
    return len(storages)


def size_bytes(tensors: list[Tensor]) -> int:
    try:
        return sum([tensor.nbytes for tensor in tensors])
    except RuntimeError:  # sparse tensors have no plain size
        return 0


def leading_size(tensors: list[Tensor]) -> int:
    for tensor in tensors:
        if tensor.ndim:
            return tensor.size(0)
    return 0
