"""Finds the command-line flag that a value in the user's code comes from, as in `num_workers=args.workers`."""

import ast
from collections.abc import Sequence

from stallscope.schema import Value
from stallscope.settings import as_text

from .source import Source, argument


def flag_change(given: ast.expr, value: Value, sources: Sequence[Source], args: Sequence[str]) -> str | None:
    """The sentence that sets the flag behind the expression `given`, if there is one. `args` are the job's."""
    if not isinstance(given, ast.Attribute) or ast.unparse(given.value) == "self":
        return None
    if any(ast.unparse(given) in source.assigned for source in sources):  # as in `args.workers //= gpus`
        return None
    for word in args:  # Hydra's form: the script's `cfg.data.workers` is set by `data.workers=1`
        key, equals, _ = word.partition("=")
        if equals and ast.unparse(given).endswith(f".{key.lstrip('+')}"):
            return f"Run with {key}={as_text(value)} in place of {word}."
    options = [call for source in sources for call in source.named("add_argument") if _dest(call) == given.attr]
    if len(options) != 1:
        return None
    names = _names(options[0])
    if isinstance(value, bool):
        turns_on = _text(argument(options[0], "action")) == "store_true"
        return f"Add {names[0]} to the command line." if value and turns_on else None
    for word, following in reversed(list(zip(args, [*args[1:], ""], strict=False))):
        flag, equals, _ = word.partition("=")
        if flag in names:
            return f"Run with {flag}{equals or ' '}{value} in place of {word if equals else f'{word} {following}'}."
    return f"Add {names[0]} {value} to the command line."


def _text(node: ast.expr | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _names(option: ast.Call) -> list[str]:
    """Its long spellings first. A positional argument has none."""
    names = [name for name in map(_text, option.args) if name.startswith("-")]
    return sorted(names, key=lambda name: not name.startswith("--"))


def _dest(option: ast.Call) -> str | None:
    names = _names(option)
    return (_text(argument(option, "dest")) or names[0].lstrip("-").replace("-", "_")) if names else None
