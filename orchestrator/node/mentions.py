"""The scripts and paths that a command names, so that they are guarded as a script's own arguments are."""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from string import Template

from stallscope.settings.program import script_text, shell_text

_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_INSTALLED = re.compile(r"/(profile\.d|site-packages|dist-packages)/")
_WITH_DEFAULT = re.compile(r"\$\{(\w+):?[-=]([^{}]*)\}")


def command_scripts(words: list[str], workdir: str) -> list[Path]:
    """The Python and shell scripts among these words, without those of installed software."""
    paths = (os.path.join(workdir, os.path.expanduser(word)) for word in words if word.endswith((".py", ".sh")))
    return [Path(path) for path in paths if os.path.isfile(path) and not _INSTALLED.search(path)]


def words_in_scripts(command: list[str], workdir: str, env: Mapping[str, str]) -> list[str]:
    """The words of the command's shell scripts, as far as their variables can be worked out without running them."""
    named = (script_text(str(path)) for path in command_scripts(command, workdir) if path.suffix == ".sh")
    texts = dict.fromkeys(filter(None, (shell_text(command, workdir), *named)))
    return [word for text in texts for word in _words(text, dict(env))]


def _words(text: str, variables: dict[str, str]) -> list[str]:
    words = []
    lexer = shlex.shlex(text.replace("\\\n", " "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    with suppress(ValueError):  # a lone quote, as in a here-document, ends what can be read
        for token in lexer:
            word = _WITH_DEFAULT.sub(lambda match: variables.get(match[1]) or match[2], token)
            word = Template(word).safe_substitute(variables)
            if assignment := _ASSIGNMENT.fullmatch(word):
                variables[assignment[1]] = assignment[2]
            if "$" not in word and "\0" not in word:
                words.append(word)
    return words
