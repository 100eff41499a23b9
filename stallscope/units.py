"""Quantities as people type them. What could mean two things is refused, with both spellings in the message."""

import re
from collections.abc import Collection
from decimal import Decimal

from stallscope.errors import InputError

_NUMBER = r"\+?(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?"
_QUANTITY = re.compile(rf"({_NUMBER})\s*([^0-9.,]*)")
_LONGEST = 64
_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_WORDS = {"kilo": "k", "mega": "m", "giga": "g", "tera": "t"}
_DATA_UNIT = re.compile(r"(kilo|mega|giga|tera|[kmgt]i?|)(bits?|bytes?|b|)(ps|/s|/sec|/second|)", re.IGNORECASE)
_SECONDS = {
    name: Decimal(seconds)
    for seconds, names in {
        "0.001": "ms",
        "1": "s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hr hrs hour hours",
        "86400": "d day days",
    }.items()
    for name in names.split()
}
UNLIMITED = "unlimited"


def _split(value: object, expected: str) -> tuple[Decimal, str]:
    """The number and the unit, without its spaces."""
    text = str(value).strip()
    match = _QUANTITY.fullmatch(text) if len(text) <= _LONGEST else None
    if match:
        return Decimal(match[1]), "".join(match[2].split())
    if re.match(r"[0-9]+,[0-9]", text):
        raise InputError(f"the comma in {text!r} is ambiguous: write {expected}, with a point for any decimals")
    raise InputError(f"{text[:_LONGEST]!r} is not {expected}")


def _data_unit(value: object, unit: str, expected: str) -> tuple[int, str, str]:
    """A unit of data in three parts: its multiple, its word for bits or bytes, and its word for "per second"."""
    match = _DATA_UNIT.fullmatch(unit)
    if not match or not unit.isascii():
        raise InputError(f"{str(value)!r} has an unknown unit: write {expected}")
    prefix = match[1].lower()
    return _PREFIXES[_WORDS.get(prefix, prefix)], match[2], match[3]


def parse_count(value: object) -> int:
    """A whole number, also as `1e3`, `1_000` or `4.0`."""
    number, unit = _split(value, "a whole number, 0 or more")
    if unit or number != number.to_integral_value():
        raise InputError(f"{str(value)!r} is not a whole number")
    return int(number)


def parse_bandwidth(value: object) -> float | None:
    """Bits per second, or None for no limit."""
    if value is None or str(value).strip().lower() in (UNLIMITED, "none", "off", "inf"):
        return None
    expected = "a bandwidth such as 1Gbit, 125MB/s or unlimited"
    number, unit = _split(value, expected)
    if not number:
        raise InputError(f"{str(value)!r} would let nothing through: write unlimited for no limit")
    if not unit:
        raise InputError(f"{str(value)!r} has no unit, so it is ambiguous: write {number:f}Gbit or {number:f}Mbit")
    multiple, word, per_second = _data_unit(value, unit, expected)
    if word.lower().startswith("bit") or (word == "b" and (per_second == "ps" or not unit.islower())):
        return float(number * multiple)
    if word.lower().startswith("byte") or (word == "B" and per_second and per_second != "PS"):
        return float(number * multiple * 8)
    stem = f"{number:f}{unit[: len(unit) - len(word) - len(per_second)].capitalize()}"
    raise InputError(f"{str(value)!r} is ambiguous: write {stem}bit for bits or {stem}B/s for bytes")


def parse_size(value: object) -> int:
    """Bytes. `MB` is a million of them and `MiB` is 2**20."""
    expected = "a size such as 25MiB or 500kB"
    number, unit = _split(value, expected)
    multiple, word, per_second = _data_unit(value, unit, expected)
    if per_second or word.lower().startswith("bit"):
        raise InputError(f"{str(value)!r} is not {expected}")
    if not word and not unit.lower().endswith("i"):
        prefix = unit.upper()[:1] or "M"
        raise InputError(f"{str(value)!r} is ambiguous: write {number:f}{prefix}iB or {number:f}{prefix}B")
    return round(number * multiple)


def parse_duration(value: object) -> float:
    """Seconds, from `90`, `90s`, `1.5 min` or `1h30m`."""
    expected = "a duration such as 90s, 10min or 1h30m"
    parts = re.split(r"(?<=[a-df-z])\s*(?=[0-9])", str(value).lower())
    seconds = Decimal(0)
    for part in parts:
        number, unit = _split(part, expected)
        if unit not in _SECONDS and (unit or len(parts) > 1):
            raise InputError(f"{str(value)!r} is not {expected}")
        seconds += number * _SECONDS[unit or "s"]
    return float(seconds)


def parse_deadline(value: object) -> float:
    """A duration that is not zero."""
    if not (seconds := parse_duration(value)):
        raise InputError(f"{str(value)!r} gives the job no time: write a duration such as 10min")
    return seconds


def parse_fraction(value: object) -> float:
    """0.05, from `5%` or `0.05`."""
    expected = "a percentage such as 5%"
    number, unit = _split(value, expected)
    if unit == "%":
        return float(number / 100)
    if unit:
        raise InputError(f"{str(value)!r} is not {expected}")
    if number >= 1:
        raise InputError(f"{str(value)!r} has no unit, so it is ambiguous: write {number:f}% if you mean per cent")
    return float(number)


def format_bandwidth(bits_per_s: float | None) -> str:
    """The one spelling of a rate, which `parse_bandwidth` reads back to the nearest bit."""
    if bits_per_s is None:
        return UNLIMITED
    bits = round(bits_per_s)
    prefix = next((prefix for prefix in "TGMk" if bits >= _PREFIXES[prefix.lower()]), "")
    return f"{(Decimal(bits) / _PREFIXES[prefix.lower()]).normalize():f}{prefix}bit"


def format_size(size_bytes: int) -> str:
    """The one spelling of a size, in the largest unit that holds it a whole number of times."""
    prefixes = ("Ti", "T", "Gi", "G", "Mi", "M", "Ki", "k")
    prefix = next((prefix for prefix in prefixes if size_bytes and size_bytes % _PREFIXES[prefix.lower()] == 0), "")
    return f"{size_bytes // _PREFIXES[prefix.lower()]}{prefix}B"


def format_ranks(ranks: Collection[int], before_last: str = ", ") -> str:
    """`rank 3`, or `ranks 0, 2-5`."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and rank == runs[-1][-1] + 1:
            runs[-1][1:] = [rank]
        else:
            runs.append([rank])
    words = ["-".join(map(str, run)) for run in runs]
    if len(words) > 6:
        return f"ranks {', '.join(words[:6])}, ..."
    shown = before_last.join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
