"""Turns winning settings into the lines to change in the user's script."""

import ast
import tokenize
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stallscope.schema import Settings, Value, facts
from stallscope.schema.prediction import Edit
from stallscope.schema.records import RankRecord
from stallscope.settings import as_text, environment
from stallscope.units import parse_size

_LOADER_KEYWORDS = {
    "loader.num_workers": "num_workers",
    "loader.prefetch_factor": "prefetch_factor",
    "loader.persistent_workers": "persistent_workers",
    "memory.pin": "pin_memory",
}
_DDP_KEYWORDS = {"network.bucket_size": "bucket_cap_mb", "memory.gradient_as_bucket_view": "gradient_as_bucket_view"}
_NEED_WORKERS = ("prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout")  # or torch raises
_LOADER_POSITIONS = {"num_workers": 5, "pin_memory": 7}
_ADVICE = {
    "memory.non_blocking": "Pass non_blocking={value} where batches are copied to the GPU, in .to() or .cuda().",
    "network.compression": "On the DDP model, call register_comm_hook(None, {value}_compress_hook), "
    "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks.",
    "cpu.affinity": "Start the job without pinning it to fewer cores (taskset, numactl, a scheduler's binding).",
}
_GONE = object()


def edits_for(changes: Settings, record: RankRecord, script: Path | None) -> list[Edit]:
    """`record` is a rank's, which knows the lines that built its loaders and models."""
    edits = []
    if keywords := {word: changes[key] for key, word in _LOADER_KEYWORDS.items() if key in changes}:
        wanted: dict[str, object] = dict(keywords)
        if keywords.get("num_workers") == 0:
            wanted |= dict.fromkeys(_NEED_WORKERS, _GONE)
        loaders = [each for each in record.get("loaders", []) if each.get("kind") == "DataLoader"]
        edits += [_call_edit(site, "DataLoader", wanted) for site in _sites(loaders)]
    if keywords := {word: _literal(key, changes[key]) for key, word in _DDP_KEYWORDS.items() if key in changes}:
        edits += [_call_edit(site, "DistributedDataParallel", keywords) for site in _sites(record.get("models", []))]
    for key, value in changes.items():
        if key == "cpu.threads":
            edits.append(_threads_edit(int(value or 1), script))
        elif key in _ADVICE:
            edits.append(_told(_ADVICE[key].format(value=value)))
        elif variables := environment({key: value}):
            edits.append(_told(f"Set {' '.join(f'{name}={text}' for name, text in variables.items())} for each rank."))
        elif key not in _LOADER_KEYWORDS | _DDP_KEYWORDS:
            edits.append(_told(f"Run with {key}={as_text(value)}."))
    return edits


def _literal(key: str, value: Value) -> Value:
    if key != "network.bucket_size":
        return value
    mebibytes = parse_size(value) / 2**20
    return int(mebibytes) if mebibytes.is_integer() else mebibytes


def _sites(built: Sequence[facts.Loader | facts.Model]) -> list[tuple[str, int] | None]:
    return list(dict.fromkeys((site["file"], site["line"]) if (site := each.get("site")) else None for each in built))


def _told(summary: str, site: tuple[str, int] | None = None) -> Edit:
    return Edit(summary=summary, file=site[0] if site else None, line=site[1] if site else None, old=None, new=None)


def _parsed(path: str | Path) -> tuple[list[bytes], list[ast.Call]]:
    """The lines in UTF-8, which the parser's columns count in, and the calls, outermost first."""
    try:
        with tokenize.open(path) as file:
            text = file.read()
        calls = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    except (OSError, SyntaxError, ValueError):
        return [], []
    return text.encode().split(b"\n"), calls


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _call_edit(site: tuple[str, int] | None, kind: str, wanted: Mapping[str, object]) -> Edit:
    given = ", ".join(f"{word}={value!r}" for word, value in wanted.items() if value is not _GONE)
    summary = f"Pass {given} to the {kind}"
    lines, calls = _parsed(site[0]) if site else ([], [])
    names = ("DataLoader",) if kind == "DataLoader" else (kind, "DDP")
    there = [call for call in calls if site and call.lineno <= site[1] <= (call.func.end_lineno or 0)]
    call = next((call for call in there if _name(call).endswith(names)), None)
    if site is None or call is None:
        return _told(f"{summary}{' that this line builds' if site else ''}.", site)
    named = {keyword.arg for keyword in call.keywords}
    unpacks = None in named or any(isinstance(argument, ast.Starred) for argument in call.args)
    if unpacks and not named >= wanted.keys():
        return _told(f"{summary}, here or in the arguments that this call unpacks.", site)
    return _edit(f"{summary}.", site[0], lines, call, _replacements(lines, call, wanted, kind))


Span = tuple[int, int, str]  # of the file's bytes, and what takes their place


def _bounds(lines: list[bytes], node: Any) -> tuple[int, int]:
    def offset(line: int, column: int) -> int:
        return sum(len(each) + 1 for each in lines[: line - 1]) + column

    return offset(node.lineno, node.col_offset), offset(node.end_lineno, node.end_col_offset)


def _replacements(lines: list[bytes], call: ast.Call, wanted: Mapping[str, object], kind: str) -> list[Span]:
    source = b"\n".join(lines)
    keywords = {keyword.arg: keyword for keyword in call.keywords}
    arguments = sorted(_bounds(lines, each) for each in (*call.args, *call.keywords))
    spans, added = [], []
    for word, value in wanted.items():
        position = _LOADER_POSITIONS.get(word, len(call.args)) if kind == "DataLoader" else len(call.args)
        if value is _GONE:
            if word in keywords:
                start, end = _bounds(lines, keywords[word])
                spans.append((max((before for _, before in arguments if before <= start), default=start), end, ""))
        elif word in keywords:
            start, end = _bounds(lines, keywords[word])
            spans.append((start, end, f"{word}={value!r}"))
        elif position < len(call.args):
            spans.append((*_bounds(lines, call.args[position]), repr(value)))
        else:
            added.append(f"{word}={value!r}")
    if added:
        closing = _bounds(lines, call)[1] - 1
        start, end = arguments[-1] if arguments else (closing, closing)
        while source[end:closing].lstrip().startswith(b")"):  # the last argument is in brackets of its own
            end = source.index(b")", end) + 1
        before = source[source.rfind(b"\n", 0, start) + 1 : start]
        alone = before.isspace() and sum(start <= other <= source.find(b"\n", start) for other, _ in arguments) == 1
        separator = f",\n{before.decode()}" if alone else ", "
        spans.append((end, end, (separator if arguments else "") + separator.join(added)))
    return spans


def _edit(summary: str, file: str, lines: list[bytes], call: ast.Call, spans: list[Span]) -> Edit:
    source = b"\n".join(lines)
    for start, end, text in sorted(spans, reverse=True):
        source = source[:start] + text.encode() + source[end:]
    after = len(lines) - (call.end_lineno or call.lineno)
    new_lines = source.split(b"\n")
    old, new = (b"\n".join(each[call.lineno - 1 : len(each) - after]).decode() for each in (lines, new_lines))
    try:
        ast.parse(source.decode())
    except SyntaxError:
        return _told(summary, (file, call.lineno))
    return Edit(summary=summary, file=file, line=call.lineno, old=old, new=new)


def _threads_edit(threads: int, script: Path | None) -> Edit:
    lines, calls = _parsed(script) if script else ([], [])
    own = [call for call in calls if _name(call) == "set_num_threads" and call.args]
    if len(own) != 1:
        instead = ", and remove any call of torch.set_num_threads"
        return _told(f"Set OMP_NUM_THREADS={threads} for each rank{instead}.")
    span = (*_bounds(lines, own[0].args[0]), str(threads))
    return _edit(f"Call torch.set_num_threads({threads}).", str(script), lines, own[0], [span])
