"""A document as GitHub's Markdown, for a pull request."""

import re

from .blocks import Bar, Block, Card, Cell, Document, Table, as_text, printable

_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=#]|(?<=\d)[.)](?= )")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_REFERENCE = re.compile(r"(?<!\w)([@#])(?=\w)")  # GitHub would notify a person, or link an issue
_BAR_WIDTH = 16
_LONG_TABLE = 15  # rows, above which it is folded away


def render(document: Document) -> str:
    parts = [f"## {_escaped(document.title)}", _escaped(document.subtitle), *map(_block, document.summary)]
    for section in (section for section in document.sections if section.blocks):
        parts += [f"### {_escaped(section.title)}", *map(_block, section.blocks)]
    return "\n\n".join(parts) + "\n"


def _escaped(text: str) -> str:
    def escape(found: re.Match[str]) -> str:
        mid_sentence = found[0] in ".)" and not found.string[: found.start()].isdigit()
        return found[0] if mid_sentence else f"\\{found[0]}"

    safe = _MARKUP.sub(escape, " ".join(printable(text).split())).translate(_ENTITIES)
    return _REFERENCE.sub(r"\1&#8288;", safe)


def _inline(cell: Cell) -> str:
    if isinstance(cell, Bar):
        return "█" * round(min(max(cell.share, 0), 1) * _BAR_WIDTH)
    text = as_text(cell)
    return f"**{_escaped(text.text)}**" if text.tone in ("strong", "good", "bad") else _escaped(text.text)


def _block(block: Block) -> str:
    if isinstance(block, Table):
        return _table(block)
    if isinstance(block, Card):
        return _card(block)
    return f"> **Warning:** {_escaped(block.text)}" if block.tone == "warning" else _inline(block)


def _table(table: Table) -> str:
    rule = ["--:" if kind == "r" else ":--" for kind in table.align]
    rows = [[_inline(head) for head in table.heads], rule, *([_inline(cell) for cell in row] for row in table.rows)]
    text = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    if len(table.rows) > _LONG_TABLE:
        return f"<details><summary>{len(table.rows)} rows</summary>\n\n{text}\n\n</details>"
    return text


def _card(card: Card) -> str:
    lines = [_inline(card.title) + (f" ({_escaped(card.aside)})" if card.aside else ""), ""]
    lines += [f"- {label}: {_escaped(text)}" if label else f"- {_escaped(text)}" for label, text in card.lines]
    if card.log:
        log = printable(card.log)
        fence = "`" * max([2, *map(len, re.findall("`+", log))]) + "`"
        lines += ["", f"{fence}text", log, fence]
    return "\n".join(lines)
