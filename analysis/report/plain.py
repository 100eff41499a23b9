"""Typed results as plain dicts and lists."""

from typing import Any

import msgspec


def to_builtins(result: object) -> Any:
    """NumPy's numbers and arrays become Python's."""
    return msgspec.to_builtins(result, enc_hook=lambda value: value.tolist())
