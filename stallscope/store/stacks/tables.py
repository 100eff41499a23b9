"""Reads a rank's stack samples from the spool, and writes its two tables."""

import json
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from stallscope.schema import stacks as names
from stallscope.schema.stacks import LIBRARY, PASSES, TRAINING, UNKNOWN_STEP, WORKER

from ..layout import TrialFolder
from ..parquet import write_table
from . import work
from .frames import Frame, origin_of, own_part, shortened
from .sources import Sources

_SAMPLE_KEY = ("step", "thread", "phase", "state", "work", "frame", "module", "module_kind")


class _CallTree:
    """Stacks that begin alike share their nodes. A node's number is its row in the `frames` table."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[int | None, Frame], int] = {}

    def innermost(self, stack: list[Frame]) -> int | None:
        node = None
        for frame in stack:
            node = self.nodes.setdefault((node, frame), len(self.nodes))
        return node


class _Stack:
    """One distinct stack of the spool, with what is worked out once for all of its samples."""

    def __init__(self, frames: list[Frame], sources: Sources) -> None:
        self._frames, self._sources = own_part(frames), sources
        self._known: dict[tuple[bool, str], tuple[str | None, int | None]] = {}

    def described(self, thread: str, phase: str, tree: _CallTree) -> tuple[str | None, int | None]:
        """The `work` and `frame` of a sample."""
        key = thread in (TRAINING, WORKER), phase
        if key not in self._known:
            self._known[key] = self._work(*key), tree.innermost(shortened(self._frames))
        return self._known[key]

    def _work(self, in_main_thread: bool, phase: str) -> str | None:
        frames = self._frames
        if not in_main_thread:
            return work.in_other_thread(frames, self._sources)
        if phase in (*PASSES, "comm"):
            return work.in_passes(frames, self._sources)
        return work.in_loading(frames) if phase == "data" else None


def collect_stacks(
    path: Path, trial: TrialFolder, rank: int, steps: dict[int, int], redact: Callable[[str], str]
) -> None:
    """Store the samples in the file at `path`, if there are any.

    `steps` has the steps' numbers by their starts on the monotonic clock. `redact` takes secrets out of a text.
    """
    sources, tree = Sources(path, redact), _CallTree()
    validation = sorted(span for entry in _entries(path) for span in entry["validation"])
    starts, numbers = list(steps), [names.BEFORE_STEPS, *steps.values()]
    weights: Counter[tuple[Any, ...]] = Counter()
    for stack, (at, step, thread, phase, state, _, weight, module, kind) in _samples(path, sources):
        if step == UNKNOWN_STEP:
            step = numbers[bisect_right(starts, at)]
        its_work, frame = stack.described(thread, phase, tree)
        if (after := bisect_right(validation, [at])) and at <= validation[after - 1][1]:
            phase = names.VALIDATION
        weights[step, thread, phase, state, its_work, frame, module or None, kind or None] += weight
    if not weights:
        return
    rows = sorted(weights, key=lambda row: row[0])
    samples: dict[str, Any] = dict(zip(_SAMPLE_KEY, zip(*rows, strict=True), strict=True))
    samples["thread"] = [_as_text(name) for name in samples["thread"]]
    samples |= {"rank": [rank] * len(rows), "weight_ns": [weights[row] for row in rows]}
    write_table(trial.table("frames", rank), "frames", _frame_columns(tree, rank, sources, redact))
    write_table(trial.table("stacks", rank), "stacks", samples)


def _frame_columns(tree: _CallTree, rank: int, sources: Sources, redact: Callable[[str], str]) -> dict[str, Any]:
    frames = [frame for _, frame in tree.nodes]
    texts = {frame: sources.text(frame) for frame in set(frames)}
    files = {file: redact(_as_text(file)) for file in {frame.file for frame in frames}}
    return {
        "rank": [rank] * len(frames),
        "frame": range(len(frames)),
        "caller": [caller for caller, _ in tree.nodes],
        "file": [None if frame.origin == LIBRARY else files[frame.file] for frame in frames],
        "line": [frame.line or None for frame in frames],
        "function": [frame.function for frame in frames],
        "module": [_as_text(frame.module) for frame in frames],
        "origin": [frame.origin for frame in frames],
        "source": [texts[frame] for frame in frames],
    }


def _as_text(name: str) -> str:
    """Parquet takes only UTF-8, which a file's name need not be."""
    return os.fsencode(name).decode(errors="replace")


def _samples(path: Path, sources: Sources) -> Iterator[tuple[_Stack, list[Any]]]:
    functions: dict[tuple[str, int], Frame] = {}
    stacks: dict[tuple[str, int], _Stack] = {}
    distinct: dict[tuple[Frame, ...], _Stack] = {}  # each epoch's workers send the same stacks again
    for entry in _entries(path):
        writer = entry["id"]
        for number, file, function, module in entry["functions"]:
            functions[writer, number] = Frame(file, 0, function, module, origin_of(file, module))
        for number, flat in entry["stacks"]:
            with suppress(KeyError):  # a full disk has cut an earlier line short
                pairs = zip((functions[writer, each] for each in flat[-2::-2]), flat[::-2], strict=True)
                frames = tuple(each if each.origin == LIBRARY else each._replace(line=line) for each, line in pairs)
                if frames not in distinct:
                    distinct[frames] = _Stack(list(frames), sources)
                stacks[writer, number] = distinct[frames]
        for row in entry["samples"]:
            if stack := stacks.get((writer, row[names.SAMPLE_ROW.index("stack")])):
                yield stack, row


def _entries(path: Path) -> Iterator[dict[str, Any]]:
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # cut short by a kill
                yield json.loads(line)
