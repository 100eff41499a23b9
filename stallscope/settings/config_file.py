"""The `config.*` settings: the text of a job's YAML, JSON or TOML file, with some of its keys changed."""

import io
import json
import math
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import tomlkit
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.scalarbool import ScalarBoolean
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, SingleQuotedScalarString
from tomlkit.exceptions import TOMLKitError

from stallscope.errors import InputError
from stallscope.schema import Settings, Value
from stallscope.settings.combine import Conflict, config_changes
from stallscope.settings.kinds import TRUTH, nearest
from stallscope.settings.parse import as_text

_PLACEHOLDERS = ("auto", "???")  # DeepSpeed's and Hydra's, for a value of any type
_SWITCHES = TRUTH | {"1": True, "0": False}


def _yaml() -> YAML:
    """It keeps comments, anchors, tags and spellings, which the job's own parser may read differently."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 10**6
    return yaml


class _Yaml:
    def load(self, text: str) -> Any:
        return _yaml().load(text)

    def assign(self, document: Any, parent: Any, name: Any, value: Value) -> None:
        """The aliases of a value that has an anchor follow it, as they would after an edit by hand."""
        old = parent[name]
        quoted = isinstance(old, DoubleQuotedScalarString | SingleQuotedScalarString)
        is_switch = isinstance(old, str) and not quoted and old.lower() in TRUTH  # as PyYAML reads `yes` and `off`
        new = self.value(_like(True if is_switch and as_text(value).lower() in TRUTH else old, value))
        anchored = getattr(getattr(old, "anchor", None), "value", None)
        uses = [(holder, key) for _, holder, key in _entries(document) if anchored and holder[key] is old]
        defines = uses and uses[0][0] is parent and uses[0][1] == name
        for holder, key in uses if defines else [(parent, name)]:
            holder[key] = new

    def value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, float):  # PyYAML reads 1e-05 as text
            digits = f"{Decimal(repr(value)):f}"
            return self.load(digits if "." in digits else f"{digits}.0")
        return DoubleQuotedScalarString(value) if isinstance(value, str) else value

    def dump(self, document: Any) -> str:
        _yaml().dump(document, text := io.StringIO())
        return text.getvalue()


class _Json:
    def load(self, text: str) -> Any:
        return json.loads(text)

    def assign(self, document: Any, parent: Any, name: Any, value: Value) -> None:
        try:
            parent[name] = _like(parent[name], value)
        except ValueError:  # TOML has no null
            raise InputError(f"cannot hold the value {as_text(value)!r}. Give another") from None

    def dump(self, document: Any) -> str:
        return json.dumps(document, indent=2)


class _Toml(_Json):
    def load(self, text: str) -> Any:
        return tomlkit.parse(text)

    def dump(self, document: Any) -> str:
        return tomlkit.dumps(document)


_FORMATS: dict[str, _Yaml | _Json] = {".yaml": _Yaml(), ".yml": _Yaml(), ".json": _Json(), ".toml": _Toml()}


def changed_text(path: Path, settings: Settings) -> str:
    """Raises a Conflict for a file that cannot be read, or a key that it lacks."""
    form, document = _read(path)
    for key, value in config_changes(settings).items():
        try:
            form.assign(document, *_place(document, key.removeprefix("config.")), value)
        except InputError as error:
            raise Conflict(key, f"{key}: {path} {error}") from None
    return form.dump(document)


def texts_in(path: Path) -> list[tuple[str, str]]:
    """The file's values that are text, each with its dotted key."""
    return [(key, str(holder[name])) for key, holder, name in _entries(_read(path)[1]) if isinstance(holder[name], str)]


def _read(path: Path) -> tuple[_Yaml | _Json, Any]:
    if (form := _FORMATS.get(path.suffix.lower())) is None:
        raise Conflict("config", f"config: {path} is no {', '.join(_FORMATS)} file. For other files, use args.*")
    try:
        return form, form.load(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        why = error.strerror
    except MarkedYAMLError as error:  # its full text quotes the file, which may hold secrets
        mark = error.problem_mark or error.context_mark
        why = f"line {mark.line + 1}: {str(error.problem).partition(' with value')[0]}"
    except UnicodeDecodeError:
        why = "it is not UTF-8. Save it as that"
    except RecursionError:
        why = "it is nested too deeply"
    except (ValueError, YAMLError, TOMLKitError) as error:
        why = " ".join(str(error).split())
    raise Conflict("config", f"config: cannot read {path}: {why}")


def _names(parent: Any) -> dict[str, Any]:
    """The keys of a mapping or a list, by their text."""
    if isinstance(parent, MutableMapping):
        return {str(name): name for name in parent}
    return {str(index): index for index in range(len(parent))} if isinstance(parent, MutableSequence) else {}


def _entries(parent: Any, prefix: str = "", seen: dict[int, Any] | None = None) -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key in the file's order, with its mapping or list and its key there. An alias is entered once."""
    seen = {} if seen is None else seen
    if id(parent) not in seen:
        seen[id(parent)] = parent
        for text, name in _names(parent).items():
            yield prefix + text, parent, name
            yield from _entries(parent[name], f"{prefix}{text}.", seen)


def _place(parent: Any, dotted: str) -> tuple[Any, Any]:
    """The mapping or list that holds a dotted key, and the key there. A misspelt key must not be added silently."""
    names = _names(parent)
    if dotted in names:
        return parent, names[dotted]
    if above := max((name for name in names if dotted.startswith(f"{name}.")), key=len, default=None):
        return _place(parent[names[above]], dotted.removeprefix(f"{above}."))
    first = dotted.partition(".")[0]
    close = nearest(first, names) if names else None
    raise InputError(f"has no key {first!r} there. " + (f"Did you mean {close}?" if close else "Add it to the file"))


def _like(old: Any, value: Value) -> Any:
    """The new value with the type that the old one suggests. Text is read as JSON, as in `1e-3` or `"[1, 2]"`."""
    if isinstance(old, Mapping):
        raise InputError(f"has a section there. Name one of its keys, such as {next(iter(old), 'name')}")
    text = as_text(value)
    if isinstance(old, bool | ScalarBoolean) and text.lower() in _SWITCHES:
        return _SWITCHES[text.lower()]
    if isinstance(old, str) and "${" not in old and old not in _PLACEHOLDERS and not isinstance(value, bool):
        return text
    with suppress(ValueError):
        if isinstance(old, int | float) and math.isfinite(number := float(text)):
            return int(Decimal(text)) if isinstance(old, int) and number.is_integer() else number
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=str)
    return text
