"""The types that settings have. Each turns text into the one JSON value that stands for its meaning."""

import difflib
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from stallscope import units
from stallscope.errors import InputError
from stallscope.schema import Value

TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TRUTH_IN_SHORT = {"1": True, "y": True, "0": False, "n": False}


@dataclass(frozen=True)
class Kind:
    described: str
    parse: Callable[[str], Value]
    json_schema: dict[str, Any]


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that was most likely meant. `num_workers` alone finds `loader.num_workers`."""
    wanted = name[:100].lower().replace("-", "_")

    def likeness(candidate: str) -> float:
        whole, last = candidate.lower(), candidate.lower().rpartition(".")[2]
        of_last = difflib.SequenceMatcher(None, wanted.rpartition(".")[2], last).ratio()
        return max(difflib.SequenceMatcher(None, wanted, whole).ratio(), 0.9 * of_last)

    best = max(known, key=likeness)
    return best if likeness(best) >= 0.6 else None


def count(least: int, most: int) -> Kind:
    def parse(text: str) -> int:
        number = units.parse_count(text)
        if not least <= number <= most:
            raise InputError(f"{text!r} is out of range: write a whole number from {least} to {most}")
        return number

    return Kind(f"{least} to {most}", parse, {"type": "integer", "minimum": least, "maximum": most})


def choice(*names: str, **other_spellings: str) -> Kind:
    spellings = {name.lower().replace("_", "-"): name for name in names} | other_spellings

    def parse(text: str) -> str:
        if name := spellings.get(re.sub(r"[\s_]+", "-", text.lower())):
            return name
        close = nearest(text, names)
        raise InputError(f"{text!r} is not one of {', '.join(names)}" + (f". Did you mean {close}?" if close else ""))

    return Kind(", ".join(names), parse, {"enum": list(names)})


def _text(described: str, parse: Callable[[str], Value], *examples: str) -> Kind:
    return Kind(described, parse, {"type": "string", "examples": list(examples)})


def _switch(text: str) -> bool:
    truth = (TRUTH | _TRUTH_IN_SHORT).get(text.lower())
    if truth is None:
        raise InputError(f"{text!r} is neither true nor false")
    return truth


def _bandwidth(text: str) -> str:
    rate = units.parse_bandwidth(text)
    if rate is not None and not 1e5 <= rate <= 1e13:
        raise InputError(f"{text!r} is out of range: write a bandwidth from 100kbit to 10Tbit, or unlimited")
    return units.format_bandwidth(rate)


def _disk_rate(text: str) -> str:
    rate = units.parse_bandwidth(text)
    if rate is not None and not 8e4 <= rate <= 8e12:
        raise InputError(f"{text!r} is out of range: write a rate from 10kB/s to 1TB/s, or unlimited")
    return units.UNLIMITED if rate is None else f"{rate / 8e6:.10g}MB/s"


def _latency(text: str) -> str:
    if text[-1:].isdigit() and text != "0":
        raise InputError(f"{text!r} has no unit, so it is ambiguous: write {text}ms")
    if (seconds := units.parse_duration(text)) > 10:
        raise InputError(f"{text!r} is out of range: write a latency from 0ms to 10s")
    return f"{round(seconds * 1000, 3):g}ms"


def _memory_limit(text: str) -> str:
    if text.lower() in (units.UNLIMITED, "none", "off"):
        return units.UNLIMITED
    if not 2**24 <= (size := units.parse_size(text)) <= 2**50:
        raise InputError(f"{text!r} is out of range: write a size of 16MiB or more, or unlimited")
    return units.format_size(size)


def _share(text: str) -> float:
    share = 1.0 if re.fullmatch(r"1(\.0*)?", text) else units.parse_fraction(text)
    if not 0 < share <= 1:
        raise InputError(f"{text!r} is out of range: write a share above 0 and up to 1, such as 0.5")
    return share


def _size(text: str) -> str:
    size = units.parse_size(text)
    if not 1 <= size <= 2**40:
        raise InputError(f"{text!r} is out of range: write a size from 1B to 1TiB")
    return units.format_size(size)


def cache_fraction(state: str) -> float:
    """How much of the data a cache state holds."""
    if state.lower() in ("cold", "warm"):
        return float(state.lower() == "warm")
    if state[:1].isalpha() or (fraction := units.parse_fraction(state)) > 1:
        raise InputError(f"{state!r} is not cold, warm or a percentage up to 100%")
    return fraction


def _cache(text: str) -> str:
    percent = round(cache_fraction(text) * 100, 2)
    return {0.0: "cold", 100.0: "warm"}.get(percent, f"{percent:g}%")


def core_numbers(text: str) -> list[int]:
    """The cores in a list such as `0-3,8`."""
    cores: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,4})\s*(?:-\s*([0-9]{1,4})\s*)?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"{text!r} is not all, split or a list of cores such as '0-3,8'")
        cores.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(cores)


def core_list(cores: Iterable[int]) -> str:
    """The reverse of `core_numbers`."""
    members = set(cores)
    firsts = sorted(core for core in members if core - 1 not in members)
    lasts = sorted(core for core in members if core + 1 not in members)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def _affinity(text: str) -> str:
    return {"all": "all", "none": "all", "split": "split"}.get(text.lower()) or core_list(core_numbers(text))


def _interface(text: str) -> str:
    if not re.fullmatch(r"[\w.:@-]{1,15}", text):
        raise InputError(f"{text!r} is not the name of one network interface, such as eth0")
    return text


def _allocator(text: str) -> str:
    options = "".join(text.split())
    if not re.fullmatch(r"\w+:(\[[^\]]*\]|[\w.]+)(,\w+:(\[[^\]]*\]|[\w.]+))*", options):
        raise InputError(f"{text!r} is not a list of allocator options such as 'expandable_segments:True'")
    return re.sub(r"(?i)(?<=:)(true|false)\b", lambda match: match[0].capitalize(), options)  # as torch spells it


def _verbatim(text: str) -> Value:
    """A number only where printing it gives back what was typed, so `010`, `1.10` and `1e-3` stay text."""
    if re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]{1,15})?", text):
        number = float(text) if "." in text else int(text)
        if str(number) == text:
            return number
    return text


SWITCH = Kind("true, false", _switch, {"enum": [True, False, "yes", "no", "on", "off"]})
BANDWIDTH = _text("a rate, or unlimited", _bandwidth, "unlimited", "1Gbit", "125MB/s")
DISK_RATE = _text("a rate, or unlimited", _disk_rate, "unlimited", "200MB/s")
LATENCY = _text("a duration", _latency, "0ms", "5ms")
MEMORY_LIMIT = _text("a size, or unlimited", _memory_limit, "unlimited", "16GiB")
SHARE = Kind("a share, up to 1", _share, {"type": ["number", "string"], "examples": [0.5]})
SIZE = _text("a size", _size, "1MiB", "25MiB")
CACHE = _text("cold, warm, a percentage", _cache, "cold", "warm", "50%")
AFFINITY = Kind(
    "all, split, a list of cores", _affinity, {"type": ["string", "integer"], "examples": ["split", "0-3,8"]}
)
INTERFACE = _text("a name", _interface, "eth0")
FOLDER = _text("a folder", os.path.normpath, "../main")
ALLOCATOR = _text("name:value,...", _allocator, "expandable_segments:True")
VERBATIM = Kind("text, as typed", _verbatim, {"type": ["string", "number", "boolean"]})
