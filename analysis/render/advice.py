"""Advice for people to read: what to do, the edit that does it, and what that gains."""

import os
import shlex
from collections.abc import Sequence

from stallscope.schema.advice import Advice, Edit
from stallscope.schema.report import ConfigReport

from .. import wording
from .blocks import Card, Text

_SMALL_SHARE = 0.05  # of the step
_NO_STALL = (
    "No stall is worth removing. To go faster, make the model's own work cheaper: a larger batch, lower precision or "
    "torch.compile. `stallscope tune --allow all` measures each of these."
)


def cards(config: ConfigReport, aside: str) -> list[Card]:
    """The opening's."""
    titles = ("What to change", "Also worth changing")
    found = [
        Card(Text(titles[index > 0], "strong"), [("", each.problem), *lines(each)], aside, diffs(each.edits))
        for index, each in enumerate(config.advice)
    ]
    small = all(each.gain and each.gain.share < _SMALL_SHARE and not each.settings for each in config.advice)
    if config.verdict.cause == "compute" and small:
        return [Card(Text(titles[0], "strong"), [("", _NO_STALL)], aside)]
    return found


def lines(advice: Advice) -> list[tuple[str, str]]:
    found = [("Do", advice.action), *([("Gain", advice.gain.summary)] if advice.gain else [])]
    found += [("Note", " ".join(advice.consequences))] if advice.consequences else []
    if settings := advice.settings:
        words = (word for key, value in settings.items() for word in ("--set", f"{key}={wording.value_text(value)}"))
        found.append(("Try", f"stallscope run {shlex.join(words)} ..."))
    return found + [("Edit", f"{place(each)}: {each.summary}" if each.file else each.summary) for each in advice.edits]


def place(edit: Edit) -> str:
    return f"{(edit.file or '').removeprefix(os.getcwd() + os.sep)}:{edit.line}"


def diffs(edits: Sequence[Edit]) -> str:
    sides = (side for edit in edits for side in (("-", edit.old), ("+", edit.new)))
    return "\n".join(f"{sign} {line}" for sign, text in sides if text for line in text.split("\n"))
