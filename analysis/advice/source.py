"""Reads the user's source files, and rewrites the arguments of a call in them. No file is ever changed."""

import ast
import os
import tokenize
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

REMOVED = object()  # as an argument's new value
_LARGEST_BYTES = 2_000_000

Span = tuple[int, int, str]  # of the file's bytes, and what takes their place


def name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def argument(call: ast.Call, word: str, position: int | None = None) -> ast.expr | None:
    by_name = next((keyword.value for keyword in call.keywords if keyword.arg == word), None)
    return by_name or (call.args[position] if position is not None and position < len(call.args) else None)


def unpacks(call: ast.Call) -> bool:
    return any(keyword.arg is None for keyword in call.keywords) or any(isinstance(a, ast.Starred) for a in call.args)


@dataclass(frozen=True)
class Source:
    path: str
    text: bytes  # in UTF-8, which the parser's columns count in
    calls: list[ast.Call]  # outermost first
    assigned: frozenset[str] = frozenset()  # the attributes that it sets, such as `args.workers`

    def named(self, *endings: str) -> list[ast.Call]:
        return [call for call in self.calls if name_of(call).endswith(endings)]

    def rewritten(
        self, call: ast.Call, wanted: Mapping[str, object], positions: Mapping[str, int]
    ) -> tuple[str, str] | None:
        """The call's whole lines, before and after. None where they would be the same, or would no longer parse."""
        text = self.text
        for start, end, replacement in sorted(self._replacements(call, wanted, positions), reverse=True):
            text = text[:start] + replacement.encode() + text[end:]
        after = self.text.count(b"\n") + 1 - (call.end_lineno or call.lineno)
        sides = (each.split(b"\n") for each in (self.text, text))
        old, new = (b"\n".join(lines[call.lineno - 1 : len(lines) - after]).decode() for lines in sides)
        return (old, new) if old != new and _parsed(text.decode()) else None

    def _bounds(self, node: Any) -> tuple[int, int]:
        starts = list(accumulate((len(line) + 1 for line in self.text.split(b"\n", node.end_lineno)), initial=0))
        return starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset

    def _replacements(self, call: ast.Call, wanted: Mapping[str, object], positions: Mapping[str, int]) -> list[Span]:
        text, keywords = self.text, {keyword.arg: keyword for keyword in call.keywords}
        arguments = sorted(self._bounds(each) for each in (*call.args, *call.keywords))
        spans, added = [], []
        for word, value in wanted.items():
            if value is REMOVED:
                if word in keywords:
                    start, end = self._bounds(keywords[word])
                    spans.append((max((before for _, before in arguments if before <= start), default=start), end, ""))
            elif word in keywords:
                spans.append((*self._bounds(keywords[word]), f"{word}={value!r}"))
            elif given := argument(call, word, positions.get(word)):
                spans.append((*self._bounds(given), repr(value)))
            else:
                added.append(f"{word}={value!r}")
        if added:
            closing = self._bounds(call)[1] - 1
            start, end = arguments[-1] if arguments else (closing, closing)
            while text[end:closing].lstrip().startswith(b")"):  # the last argument is in brackets of its own
                end = text.index(b")", end) + 1
            before = text[text.rfind(b"\n", 0, start) + 1 : start]
            alone = before.isspace() and sum(start <= other <= text.find(b"\n", start) for other, _ in arguments) == 1
            separator = f",\n{before.decode()}" if alone else ", "
            spans.append((end, end, (separator if arguments else "") + separator.join(added)))
        return spans


def source_of(path: str) -> Source:
    """A file that is not there, or is not Python, has no calls."""
    try:
        status = os.stat(path)
        if os.path.isfile(path) and status.st_size <= _LARGEST_BYTES:
            return _read(path, status.st_mtime_ns, status.st_size)
    except (OSError, SyntaxError, ValueError):
        pass
    return Source(path, b"", [])


@lru_cache(maxsize=16)
def _read(path: str, *version: int) -> Source:
    with tokenize.open(path) as file:
        text = file.read()
    nodes = list(ast.walk(tree)) if (tree := _parsed(text)) else []
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return Source(path, text.encode(), calls, frozenset(map(ast.unparse, stored)))


def _parsed(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # about the user's escape sequences
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None
