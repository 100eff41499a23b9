"""Reads a sweep file into a plan, or reports all of its mistakes at once, each with its line."""

import itertools
import math
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stallscope.errors import InputError
from stallscope.schema import Settings, Value
from stallscope.settings import TABLE, as_text
from stallscope.settings.combine import Conflict
from stallscope.settings.kinds import nearest
from stallscope.settings.parse import in_order, parse_key, parse_value
from stallscope.settings.program import find_command

from .checkouts import check_files
from .keys import DEFAULT_REPEATS, KEYS, SECTIONS
from .plan import Plan, check_trial_count, make_plan, workload_script
from .yaml_tree import YamlNode, load

MAX_MISTAKES = 50
_PROGRAMS = ("script", "workload", "module", "command")
_SHELL_SYNTAX = re.compile(r"&&|\|\|?|;|<|2?>>?|2>&1|\$\{?[A-Z_]+\}?")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_ENDS_A_COMMAND = re.compile(r"[;&|<>`]|\$\(|\n(?!\s*(-|$))")  # a further line may hold more flags
_NEEDS_A_SHELL = "needs a shell, and none is used: put the line in a script, or in sh -c '...'"
_ASSIGNMENT = re.compile(r"\w+=")
_GROUPS = {key.partition(".")[0] for key in TABLE}


def plan_from_file(
    path: str | Path, overrides: Settings | None = None, *, local: bool = True, repeats: int | str | None = None
) -> Plan:
    """The plan of a sweep file. `overrides` hold for every config. Only a `local` plan's data must exist here."""
    path = Path(os.path.expanduser(path))
    root = load(path)
    if root.pairs is None:
        raise InputError(f"{path}, line {root.line}: a sweep file has `key: value` lines, such as `script: train.py`")
    sweep = _Sweep(path)
    sweep.read(root)
    if repeats is not None:
        unused = () if repeats == "auto" else ("max_time", "tolerance")
        sweep.values = {key: value for key, value in sweep.values.items() if key not in unused} | {"repeats": repeats}
    sweep.check_program()
    if local:
        sweep.check_data()
        sweep.check_command()
    try:
        plan = sweep.plan(overrides or {})
        if not sweep.mistakes:
            check_files(plan, local=local)
    except Conflict as conflict:
        sweep.mistake(sweep.lines.get(conflict.key, root.line), str(conflict))
    if sweep.mistakes:
        raise sweep.error()
    return plan


class _Sweep:
    """What has been read so far. A part with a mistake is left out, so that the rest can still be checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = os.path.dirname(os.path.abspath(path))
        self.values: dict[str, Any] = {}
        self.sections: dict[str, dict[str, list[Value]]] = {"base": {}, "vary": {}}
        self.lines: dict[str, int] = {}
        self.misspelt: set[str | None] = set()
        self.mistakes: list[tuple[int, str]] = []

    def mistake(self, line: int, message: str) -> None:
        self.mistakes.append((line, message))
        if len(self.mistakes) >= MAX_MISTAKES:
            raise self.error()

    def error(self) -> InputError:
        lines = [f"{self.path}, line {line}: {message}" for line, message in sorted(self.mistakes)]
        if len(lines) > 1:
            lines.insert(0, f"{len(lines)}{' or more' * (len(lines) >= MAX_MISTAKES)} mistakes in the sweep file")
        return InputError("\n  ".join(lines))

    @contextmanager
    def at(self, node: YamlNode, key: str | None = None) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if len(self.mistakes) >= MAX_MISTAKES:
                raise
            self.mistake(node.line, f"{key}: {error}" if key else str(error))

    def read(self, root: YamlNode) -> None:
        for name, node in root.pairs or []:
            with self.at(name):
                key = _key_text(name).lower()
                if key in self.lines:
                    raise InputError(f"{key} is repeated (first on line {self.lines[key]}): keep one")
                if key in SECTIONS:
                    self.lines[key] = name.line
                    self._read_section(key, node)
                elif key in KEYS:
                    self.lines[key] = name.line
                    self._read_key(key, node)
                elif key != "$schema":
                    raise self._unknown(_key_text(name))

    def _unknown(self, key: str) -> InputError:
        if key.partition(".")[0] in _GROUPS:
            return InputError(f"{key} belongs to the settings: put it under base or vary")
        close = nearest(key, [*KEYS, *SECTIONS, *TABLE])
        self.misspelt.add(close)
        if close is None:
            return InputError(f"unknown key {key!r}. The keys are {', '.join([*KEYS, *SECTIONS])}")
        return InputError(f"unknown key {key!r}. Did you mean {close}{', under base or vary' * (close in TABLE)}?")

    def _read_key(self, key: str, node: YamlNode) -> None:
        parse = KEYS[key].kind.parse
        if node.empty and key not in _PROGRAMS:
            return
        with self.at(node, key):
            if key == "args":
                self.values[key] = [parse(word) for word in _words(node)]
            elif key == "command":
                _check_is_one_command(node.text or "")
                self.values[key] = _command([str(parse(word)) for word in _words(node)])
            elif key in ("data", "writable"):
                self.values[key] = [parse(_text(item)) for item in _listed(node)]
            else:
                self.values[key] = parse(_text(_single(node)).strip())

    def _read_section(self, section: str, node: YamlNode) -> None:
        lines: dict[str, int] = {}
        for name, place, value in self._flattened(section, node, ""):
            with self.at(place):
                key = parse_key(name)
                if key in lines:
                    raise InputError(f"{key} is repeated (first on line {lines[key]}): keep one")
                lines[key] = self.lines[key] = place.line
                self._read_setting(section, key, value)

    def _flattened(self, section: str, node: YamlNode, prefix: str) -> Iterator[tuple[str, YamlNode, YamlNode]]:
        """Dotted names, whether they were written dotted, nested or as a list of `- key: value`."""
        if node.pairs is None and not node.items and not node.empty and node.items != []:
            self.mistake(node.line, f"{section} takes `setting: value` lines, not {node.text!r}")
        for item in node.items or []:
            yield from self._flattened(section, item, prefix)
        for name, value in node.pairs or []:
            if name.text is None:
                self.mistake(name.line, "a key must be plain text")
            elif value.pairs is not None:
                yield from self._flattened(section, value, f"{prefix}{name.text.strip()}.")
            else:
                yield prefix + name.text.strip(), name, value

    def _read_setting(self, section: str, key: str, node: YamlNode) -> None:
        items = _listed(node)
        if not items:
            raise InputError(f"{key} has an empty list: give it a value, or remove it")
        if section == "base" and len(items) > 1:
            raise InputError(f"{key} has {len(items)} values: base takes one, so move it to vary")
        values = []
        for item in items:
            with self.at(item, key):
                values.append(parse_value(key, _text(item), item.quoted))
        if values:
            self.sections[section][key] = values

    def check_program(self) -> None:
        given = [key for key in _PROGRAMS if key in self.lines]
        if len(given) > 1:
            self.mistake(self.lines[given[1]], f"{' and '.join(given)} each say what to run: keep one")
        elif not given and self.misspelt.isdisjoint(_PROGRAMS):
            self.mistake(1, "nothing to run: add script, workload, module or command")
        in_checkouts = all(self.sections["base"].get("checkout") or self.sections["vary"].get("checkout", [None]))
        script = self._path(self.values.get("script", ""))
        if "script" in self.values and not in_checkouts and not os.path.isfile(script):
            self.mistake(self.lines["script"], f"script: there is no file {script}. Paths start at the sweep file")

    def check_command(self) -> None:
        if "command" in self.values and "checkout" not in self.lines and "env.PATH" not in self.lines:
            try:
                find_command(self.values["command"][0], self.folder)
            except InputError as error:
                self.mistake(self.lines["command"], f"command: {error}")

    def check_data(self) -> None:
        if "--generate" not in self.values.get("args", []) and "args.generate" not in self.lines:  # a workload's flag
            for path in map(self._path, self.values.get("data", [])):
                if not os.path.exists(path):
                    self.mistake(self.lines["data"], f"data: there is nothing at {path}. Paths start at the sweep file")

    def _path(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.folder, path))

    def plan(self, overrides: Settings) -> Plan:
        values = self.values
        args, data = values.get("args", []), values.get("data", [])
        script = values.get("module") or self._path(values.get("script", ""))
        if "workload" in values:
            script = workload_script(values["workload"])
            if data and not any(word.partition("=")[0] == "--data" for word in args):
                args = [*args, "--data", data[0]]
        misread = "repeats" in self.lines and "repeats" not in values and self.mistakes  # it may have meant auto
        if "command" in values:
            script, args = values["command"][0], [*values["command"][1:], *args]
        return make_plan(
            script,
            self._configs(overrides),
            name=self.path.stem,
            module="module" in values,
            command="command" in values,
            args=args,
            data=data,
            writable=values.get("writable", []),
            steps=values.get("steps"),
            warmup=values.get("warmup"),
            repeats="auto" if misread else values.get("repeats", DEFAULT_REPEATS),
            seed=values.get("seed", 0),
            timeout_s=values.get("timeout"),
            hang_after_s=values.get("hang_after"),
            parallel=values.get("parallel", 1),
            workdir=self.folder,
            time_limit_s=values.get("max_time"),
            tolerance=values.get("tolerance"),
            config_file=values.get("config"),
            arg_style=values.get("arg_style"),
            node_type=values.get("node_type"),
        )

    def _configs(self, overrides: Settings) -> list[Settings]:
        """Every combination, baseline first, in an order that does not depend on the order of the file's keys."""
        base = {key: values[0] for key, values in self.sections["base"].items()} | overrides
        given = self.sections["vary"]
        vary = {key: _without_repeats(given[key]) for key in in_order(given) if key not in overrides}
        repeats = self.values.get("repeats", DEFAULT_REPEATS)
        repeats = 1 if repeats == "auto" else repeats
        if self.values.get("design") == "one-at-a-time":
            centre = {key: values[0] for key, values in vary.items()} | base
            changes = [{key: v} for key, values in vary.items() for v in _without_repeats([centre[key], *values])[1:]]
            check_trial_count(1 + len(changes), repeats)
            return [centre | change for change in [{}, *changes]]
        check_trial_count(math.prod(map(len, vary.values())), repeats)
        return [base | dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]


def _command(words: list[str]) -> list[str]:
    if not words or not words[0]:
        raise InputError("it is empty: write the command as you would type it, such as bash train.sh")
    if words[0].endswith(".py") and os.sep not in words[0]:
        raise InputError(f"{words[0]} is no command: write python {words[0]}, or give it as script")
    if _ASSIGNMENT.match(words[0]):  # its value may be a secret
        name = words[0].partition("=")[0]
        raise InputError(f"{name}=... needs a shell, and none is used: put env.{name} under base")
    for word in filter(_SHELL_SYNTAX.fullmatch, words):
        raise InputError(f"{word!r} {_NEEDS_A_SHELL}")
    return words


def _check_is_one_command(text: str) -> None:
    """Or the second command would become the first one's arguments, as in `rm -r out; python train.py`."""
    if found := _ENDS_A_COMMAND.search(_QUOTED.sub("", text)):
        raise InputError(f"{'a second line' if found[0].isspace() else repr(found[0])} {_NEEDS_A_SHELL}")


def _without_repeats(values: list[Value]) -> list[Value]:
    return list({(type(value), as_text(value)): value for value in values}.values())


def _key_text(node: YamlNode) -> str:
    if node.text is None:
        raise InputError("a key must be plain text")
    return node.text.strip()


def _listed(node: YamlNode) -> list[YamlNode]:
    return [node] if node.items is None else node.items


def _single(node: YamlNode) -> YamlNode:
    return node.items[0] if node.items and len(node.items) == 1 else node


def _text(node: YamlNode) -> str:
    if node.text is None:
        found = "a list" if node.pairs is None else "`key: value`"
        raise InputError(f"expected one value, and found {found}: put it in quotes if it is text")
    return node.text


def _words(node: YamlNode) -> list[str]:
    """The script's arguments. One string is split as a shell would, and so is an unquoted `- --lr 0.1` in a list."""
    if node.pairs is not None:
        raise InputError("it takes a list or one string. For `flag: value` lines, put args under base")
    words = []
    for item in _listed(node):
        text = _text(item)
        one_word = item is not node and (item.quoted or not text.startswith("-") or "=" in text.split()[0])
        try:
            words += [text] if one_word else shlex.split(text.replace("\\\n", " "))
        except ValueError as error:
            raise InputError(f"{text!r} cannot be split into arguments: {str(error).lower()}") from None
    return words
