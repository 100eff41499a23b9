"""From the names and values that people type to their normal form."""

import os
import re
from collections.abc import Iterable, Mapping

from stallscope.errors import InputError
from stallscope.schema import Settings, Value
from stallscope.settings.kinds import TRUTH, nearest
from stallscope.settings.table import TABLE, Setting

_PLACES = {key: place for place, key in enumerate(TABLE)}
_FROM_THE_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_TORCH_NAMES = {
    "pin_memory": "memory.pin",
    "batch_size": "batch.per_rank",
    "bucket_cap_mb": "network.bucket_size",
    "nproc_per_node": "ranks_per_node",
    "multiprocessing_context": "loader.start_method",
}


def parse_key(key: str) -> str:
    """A setting's name as the table spells it. Case, and `-` for `_`, matter only in the job's own names."""
    group, _, name = key.strip().partition(".")
    if group.lower() == "args":
        if not re.fullmatch(r"-{0,2}[^\s=-][^\s=]*", name):
            raise InputError(f"{key!r} names no flag: write it as args.batch-size")
        return f"args.{name.removeprefix('--')}"
    if group.lower() == "config":
        if not name:
            raise InputError(f"{key!r} names no key: write it as config.data.batch_size, and the file as `config:`")
        return f"config.{name}"
    if group.lower() == "env":
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise InputError(f"{key!r} names no environment variable: write it as env.NCCL_ALGO")
        if name in _FROM_THE_LAUNCHER:
            raise InputError(f"{key} is set by the launcher: use nodes and ranks_per_node")
        return f"env.{name}"
    spelled = key.strip().lower().replace("-", "_")
    if spelled in TABLE:
        return spelled
    close = _TORCH_NAMES.get(spelled.rpartition(".")[2]) or nearest(spelled, TABLE)
    fix = f"Did you mean {close.replace('*', name)}?" if close else f"For a flag of the script, write args.{key}"
    raise InputError(f"unknown setting {key!r}. {fix}")


def lookup(key: str) -> Setting:
    """The table's row for a key in normal form."""
    return TABLE.get(key) or TABLE[key.partition(".")[0] + ".*"]


def in_order(keys: Iterable[str]) -> list[str]:
    return sorted(keys, key=lambda key: (_PLACES[lookup(key).key], key))


def as_text(value: Value) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def parse_value(key: str, text: str, quoted: bool = False) -> Value:
    """None means "as the script has it". Quotes keep `true` and `null` as text for a flag or a variable."""
    kind = lookup(key).kind
    if "\0" in text:
        raise InputError(f"{text!r} holds a NUL character")
    if key in TABLE:
        if not text.strip():
            raise InputError(f"the value is missing: it takes {kind.described}")
        return None if text.strip().lower() in ("null", "~", "default") else kind.parse(text.strip())
    if not quoted and not text:
        raise InputError('the value is missing: write "" for empty text')
    if not quoted and text in ("null", "Null", "NULL"):
        return None
    if not quoted and key.startswith(("args.", "config.")) and text.lower() in ("true", "false"):
        return TRUTH[text.lower()]
    return kind.parse(_for_nccl(text) if key.startswith("env.NCCL_") else os.path.expanduser(text))


def _for_nccl(text: str) -> str:
    """NCCL reads only the digits that a number starts with: `True` as 0, and `4M` as 4."""
    if re.fullmatch(r"(?i)[0-9]+\s*[kmg]i?b?", text):
        raise InputError(f"NCCL would ignore the unit in {text!r}: write the number in full")
    return str(int(TRUTH[text.lower()])) if text.lower() in TRUTH else text


def parse_settings(given: Mapping[str, Value]) -> Settings:
    """Settings from Python values. Those already in normal form come back unchanged."""
    return _parse_all((key, as_text(value), isinstance(value, str), key) for key, value in given.items())


def parse_assignments(assignments: Iterable[str]) -> Settings:
    """Settings from `--set KEY=VALUE`."""
    entries = []
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        if "=" not in assignment:
            raise InputError(f"--set {assignment}: write KEY=VALUE, such as loader.num_workers=4")
        entries.append((key, text[1:-1] if quoted else text, quoted, f"--set {assignment}"))
    return _parse_all(entries)


def _parse_all(entries: Iterable[tuple[str, str, bool, str]]) -> Settings:
    settings: Settings = {}
    mistakes = []
    for name, text, quoted, place in entries:
        try:
            key = parse_key(name)
            if key in settings:
                raise InputError(f"{key} is given twice: keep one, or compare them in a sweep")
            settings[key] = parse_value(key, text, quoted)
        except InputError as error:
            mistakes.append(f"{place}: {error}")
    if mistakes:
        raise InputError("\n".join(mistakes))
    return {key: settings[key] for key in in_order(settings) if settings[key] is not None}
