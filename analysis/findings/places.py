"""How a finding names a line of the user's code."""

from pathlib import PurePath

from stallscope.schema.lines import Line, Place
from stallscope.schema.observed import SourceSite


def place_of(site: SourceSite | None) -> Place | None:
    return Place(site["file"], site["line"], site["function"]) if site else None


def short(place: Place) -> str:
    return f"{PurePath(place.file).name}:{place.line}"


def at(place: Place | None, lead: str = " at") -> str:
    """Such as ` at train.py:12`, or nothing where the line is not known."""
    return f"{lead} {short(place)}" if place else ""


def most_of_it(line: Line | None, whole_ms: float) -> str:
    """Such as ` 71% of it is dataset.py:58, in PIL.Image.Image.resize.`, or nothing."""
    if line is None or whole_ms <= 0:
        return ""
    return f" {min(1, line.ms / whole_ms):.0%} of it is {short(line)}" + (
        f", in {line.callee}." if line.callee else "."
    )
