"""Makes the sweep file's JSON Schema and the manual's tables from the code.

`python -m stallscope.orchestrator.sweep.reference docs` writes them.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from stallscope.settings import TABLE, Setting

from .keys import KEYS, SECTIONS
from .plan import MAX_TRIALS
from .yaml_tree import MAX_BYTES, MAX_DEPTH, MAX_VALUES


def json_schema() -> dict[str, Any]:
    keys = {name: {"description": key.meaning, **key.kind.json_schema} for name, key in KEYS.items()}
    sections = {name: {"description": meaning, **_section(name == "vary")} for name, meaning in SECTIONS.items()}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "stallscope sweep file",
        **_closed({"$schema": {"type": "string"}, **keys, **sections}),
        "oneOf": [{"required": [name]} for name in ("script", "workload", "module", "command")],
        "definitions": {key.removesuffix(".*"): _definition(setting) for key, setting in TABLE.items()},
    }


def _closed(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _definition(setting: Setting) -> dict[str, Any]:
    return {"description": setting.meaning, "anyOf": [setting.kind.json_schema, {"enum": [None, "default"]}]}


def _section(lists: bool) -> dict[str, Any]:
    """Every setting under its dotted name, and again nested."""
    properties: dict[str, Any] = {}
    patterns = {}
    for key in TABLE:
        one = {"$ref": f"#/definitions/{key.removesuffix('.*')}"}
        value = {"anyOf": [one, {"type": "array", "items": one, "minItems": 1}]} if lists else one
        group, _, name = key.partition(".")
        if name == "*":
            patterns[rf"^{group}\..+"] = value
            properties[group] = {"type": "object", "additionalProperties": value}
            continue
        properties[key] = value
        if name:
            properties.setdefault(group, _closed({}))["properties"][name] = value
    return {**_closed(properties), "patternProperties": patterns}


def _tables() -> dict[str, list[list[str]]]:
    settings = [
        [f"`{s.key}`", s.kind.described, s.effect, s.no_effect or "", "" if s.changes == "nothing" else s.changes]
        for s in TABLE.values()
    ]
    return {
        "keys": [
            ["Key", "Value", "Meaning"],
            *([f"`{name}`", key.kind.described, key.meaning] for name, key in KEYS.items()),
            *([f"`{name}`", "settings", meaning] for name, meaning in SECTIONS.items()),
        ],
        "settings": [["Setting", "Values", "Effect", "No effect", "Changes"], *settings],
        "limits": [
            ["What", "Limit"],
            ["File size", f"{MAX_BYTES // 1024} KiB"],
            ["Nesting", f"{MAX_DEPTH} levels"],
            ["Keys and values, with aliases written out", str(MAX_VALUES)],
            ["Trials, before duplicates are removed", str(MAX_TRIALS)],
        ],
    }


def with_tables(page: str) -> str:
    """The page, with a current table under each `<!-- generated: NAME -->`."""

    def table(marker: re.Match[str]) -> str:
        head, *rows = _tables()[marker[2]]
        return marker[1] + "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])

    return re.sub(r"(<!-- generated: (\w+) -->\n\n)(?:\|.*\n)*", table, page)


def write(docs: Path) -> None:
    (docs / "sweep.schema.json").write_text(json.dumps(json_schema(), indent=1) + "\n", encoding="utf-8")
    page = docs / "sweeps.md"
    page.write_text(with_tables(page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
