"""A sweep file as a tree of the text that was typed, with lines.

YAML's own typing is never applied: it would turn `1.10` into 1.1 and `010` into 10 on their way to the script.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from stallscope.errors import InputError

MAX_BYTES = 128 * 1024
MAX_DEPTH = 8
MAX_VALUES = 3000

_QUOTED_OR_ODD_SPACE = re.compile(r"""(?<![^\s\[{,])("(?:[^"\\\n]|\\.)*"|'[^'\n]*')|[\t\u00a0\u202f\u3000]""")


@dataclass
class YamlNode:
    """A scalar has `text`, a list has `items` and a mapping has `pairs`, in which a key may repeat."""

    line: int
    text: str | None = None
    quoted: bool = False
    items: list["YamlNode"] | None = None
    pairs: list[tuple["YamlNode", "YamlNode"]] | None = None
    size: int = field(default=1, repr=False)  # values in here, with aliases written out
    depth: int = field(default=0, repr=False)

    @property
    def empty(self) -> bool:
        return not self.quoted and self.text in ("", "null")


class _Refusal(Exception):
    """A line, and what is wrong there."""


def load(path: Path) -> YamlNode:
    content = _read(path)
    text = _tidy(content.decode(json.detect_encoding(content), errors="replace"))  # YAML's encodings are JSON's
    _refuse_lost_letters(path, text)
    try:
        documents = list(_documents(iter(YAML(typ="safe", pure=True).parse(text))))
    except _Refusal as refusal:
        raise InputError(f"{path}, line {refusal.args[0]}: {refusal.args[1]}") from None
    except MarkedYAMLError as error:
        raise InputError(f"{path}, {_syntax_mistake(error, text)}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line}: remove the control character {chr(error.character)!r}") from None
    except (AssertionError, ValueError, OverflowError) as error:  # an unknown %YAML version, an impossible escape
        raise InputError(f"{path}: this is not valid YAML: {error}") from None
    if not documents:
        raise InputError(f"{path} is empty: a sweep file needs at least `script: train.py`")
    if len(documents) > 1:
        raise InputError(f"{path}, line {documents[1].line}: a second document starts here: keep one sweep in a file")
    return documents[0]


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the sweep file {path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES // 1024} KiB for a sweep file")
    return content


def _refuse_lost_letters(path: Path, text: str) -> None:
    """A letter that could not be decoded would reach the script as another one. In a comment it does no harm."""
    for number, line in enumerate(text.split("\n"), 1):
        if "\ufffd" in re.split(r"(?:^|\s)#", line)[0]:
            raise InputError(f"{path}, line {number}: {line.strip()[:60]!r} is not UTF-8: save the file as UTF-8")


def _tidy(text: str) -> str:
    """One kind of line end, and plain spaces for the tabs and no-break spaces that editors and web pages leave."""
    text = re.sub(r"\r+\n?", lambda match: "\n" * (1 if "\n" in match[0] else len(match[0])), text.rstrip("\x1a"))
    text = re.sub(r"[\ufeff\u200b]", "", text)
    level = min(map(len, re.findall(r"(?m)^ +(?=[^\s#])", text)), default=2)  # a tab is one level of this file's
    text = re.sub(r"(?m)^[ \t]+", lambda match: match[0].expandtabs(min(level, 8)), text)
    return _QUOTED_OR_ODD_SPACE.sub(lambda match: match[1] or " ", text)


def _syntax_mistake(error: Any, text: str) -> str:
    opened = error.context_mark and re.search("flow|quoted|simple key", error.context or "")
    mark = error.context_mark if opened else error.problem_mark or error.context_mark
    shown = "".join(text.split("\n")[mark.line : mark.line + 1]).strip()[:60]
    return (
        f"line {mark.line + 1}: {shown!r} is not valid YAML ({error.problem}). "
        "Check the indentation, the brackets and the quotes, and put a space after each colon"
    )


def _documents(stream: Iterator[Any]) -> Iterator[YamlNode]:
    for event in stream:
        if isinstance(event, events.DocumentStartEvent):
            root = _Builder(stream).node(next(stream), 0)
            if not root.empty:
                yield root


class _Builder:
    """Builds from the parser's events, so that a file past a limit is refused before the rest of it is parsed."""

    def __init__(self, stream: Iterator[Any]) -> None:
        self._stream = stream
        self._anchors: dict[str, YamlNode] = {}
        self._values = 0

    def node(self, event: Any, depth: int) -> YamlNode:
        line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise _Refusal(line, f"*{event.anchor} refers to no anchor: put it in quotes if it is text")
            node = self._anchors[event.anchor]
            self._count(line, node.size, depth + node.depth)
            return node
        self._count(line, 1, depth)
        if event.tag and not event.tag.endswith((":str", ":int", ":float", ":bool", ":seq", ":map", ":null")):
            raise _Refusal(line, f"the tag {event.tag} means nothing here: put it in quotes if it is text")
        if isinstance(event, events.ScalarEvent):
            node = YamlNode(line, event.value, quoted=bool(event.style) or (event.tag or "").endswith(":str"))
        else:
            node = self._collection(event, line, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _collection(self, start: Any, line: int, depth: int) -> YamlNode:
        children = []
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            children.append(self.node(event, depth + 1))
        node = YamlNode(
            line, size=1 + sum(c.size for c in children), depth=1 + max((c.depth for c in children), default=0)
        )
        if isinstance(start, events.SequenceStartEvent):
            node.items = children
        else:
            node.pairs = _merged(list(zip(children[::2], children[1::2], strict=True)))
        return node

    def _count(self, line: int, values: int, depth: int) -> None:
        self._values += values
        if depth > MAX_DEPTH:
            raise _Refusal(line, f"this is nested past the limit of {MAX_DEPTH} levels")
        if self._values > MAX_VALUES:
            raise _Refusal(line, f"the file is past the limit of {MAX_VALUES} keys and values, aliases included")


def _merged(pairs: list[tuple[YamlNode, YamlNode]]) -> list[tuple[YamlNode, YamlNode]]:
    """The pairs, with each `<<` replaced by those that it brings in and no other pair overrides."""
    result = [(key, value) for key, value in pairs if key.text != "<<"]
    for source in (source for key, value in pairs if key.text == "<<" for source in value.items or [value]):
        if source.pairs is None:
            raise _Refusal(source.line, "<< takes a mapping, or a list of them")
        taken = {key.text for key, _ in result}
        result += [(key, value) for key, value in source.pairs if key.text not in taken]
    return result
