"""Advice for people to read: what to do, the edit that does it, and what that gains."""

import os
import shlex
from collections.abc import Sequence
from pathlib import PurePath

from stallscope.schema.advice import Advice, Edit
from stallscope.schema.report import ConfigReport

from .. import wording
from ..advice.choice import WORTHWHILE
from .blocks import Card, Text

_NOT_PREDICTED = "This run cannot predict it. The command below measures it."
_NO_STALL = (
    "No stall is worth removing. To go faster, make the model's own work cheaper: a larger batch, lower precision or "
    "torch.compile. `stallscope tune --allow batch,autocast,compile` measures each of these."
)


def cards(config: ConfigReport, aside: str) -> list[Card]:
    """The opening's."""
    titles = ("What to change", "Also worth changing")
    found = [
        Card(Text(titles[index > 0], "strong"), [*_problem(each, config), *lines(each)], aside, diffs(each.edits))
        for index, each in enumerate(config.advice)
    ]
    small = all(each.gain and each.gain.share < WORTHWHILE and not each.settings for each in config.advice)
    if config.verdict.cause == "compute" and small:
        return [Card(Text(titles[0], "strong"), [("", _NO_STALL)], aside)]
    return found


def _problem(advice: Advice, config: ConfigReport) -> list[tuple[str, str]]:
    """With its line, unless the verdict or the sentence itself has given that."""
    where = advice.where
    line = next((each for each in (*config.lines, *config.startup_lines) if each.place == where), None)
    if line is None or where == config.verdict.where or not line.source or line.source in advice.problem:
        return [("", advice.problem)]
    return [("", advice.problem), ("Where", f"{PurePath(line.file).name}:{line.line}: {line.source}")]


def lines(advice: Advice) -> list[tuple[str, str]]:
    """Edits come last where a diff follows them."""
    edits = [("Edit", f"{place(each)}: {each.summary}" if each.file else each.summary) for each in advice.edits]
    rest = [("Gain", advice.gain.summary)] if advice.gain else [("Gain", _NOT_PREDICTED)] * bool(advice.settings)
    rest += [("Note", " ".join(advice.consequences))] if advice.consequences else []
    rest += [("Note", reason) for reason in advice.rejected if reason not in advice.action]
    if settings := advice.settings:
        words = (word for key, value in settings.items() for word in ("--set", f"{key}={wording.value_text(value)}"))
        data = " --data PATH" * ("storage.cache" in settings)
        rest.append(("Try", f"stallscope run {shlex.join(words)}{data} SCRIPT"))
    return [("Do", advice.action), *(rest + edits if diffs(advice.edits) else edits + rest)]


def place(edit: Edit) -> str:
    return f"{(edit.file or '').removeprefix(os.getcwd() + os.sep)}:{edit.line}"


def diffs(edits: Sequence[Edit]) -> str:
    sides = (side for edit in edits for side in (("-", edit.old), ("+", edit.new)))
    return "\n".join(f"{sign} {line}" for sign, text in sides if text for line in text.split("\n"))
