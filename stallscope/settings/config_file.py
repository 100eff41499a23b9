"""The `config.*` settings: the text of a job's YAML, JSON or TOML file, with some of its keys changed."""

import io
import json
from collections.abc import Mapping, MutableMapping, MutableSequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import tomlkit
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from stallscope.errors import InputError
from stallscope.schema import Settings, Value
from stallscope.settings.combine import Conflict, config_changes
from stallscope.settings.kinds import nearest
from stallscope.settings.parse import as_text


def _yaml() -> YAML:
    """It keeps comments, anchors, tags and spellings, which the job's own parser may read differently."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 10**6
    return yaml


class _Yaml:
    def load(self, text: str) -> Any:
        return _yaml().load(text)

    def value(self, value: Any) -> Any:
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

    def value(self, value: Any) -> Any:
        return value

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
    if (form := _FORMATS.get(path.suffix.lower())) is None:
        raise Conflict("config", f"config: {path} is no {', '.join(_FORMATS)} file. For other files, use args.*")
    try:
        document = form.load(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Conflict("config", f"config: cannot read {path}: {error.strerror}") from None
    except (ValueError, YAMLError) as error:
        raise Conflict("config", f"config: cannot read {path}: {' '.join(str(error).split())}") from None
    for key, value in config_changes(settings).items():
        try:
            parent, name = _place(document, key.removeprefix("config."))
            parent[name] = form.value(_like(parent[name], value))
        except InputError as error:
            raise Conflict(key, f"{key}: {path} {error}") from None
    return form.dump(document)


def _place(parent: Any, dotted: str) -> tuple[Any, Any]:
    """The mapping or list that holds a dotted key, and the key there. A misspelt key must not be added silently."""
    names: dict[str, Any] = {}
    if isinstance(parent, MutableMapping):
        names = {str(name): name for name in parent}
    elif isinstance(parent, MutableSequence):
        names = {str(index): index for index in range(len(parent))}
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
    if isinstance(old, str) and "${" not in old and not isinstance(value, bool):
        return text
    try:
        new = json.loads(text)
    except ValueError:
        return text
    return float(new) if isinstance(old, float) and type(new) is int else new
