"""Tells a Python script, which stallscope runs itself, from a command, which it follows into its ranks."""

import os
import shutil
from contextlib import suppress

from stallscope.errors import InputError


def is_command(word: str, *, after_dashes: bool) -> bool:
    """Whether the first word of a job is a command. After `--`, a Python entry point is one too."""
    if word.endswith(".py"):
        return False
    if not os.path.isfile(word):
        return after_dashes or shutil.which(word) is not None
    first_line = b""
    with suppress(OSError), open(word, "rb") as file:
        first_line = file.readline(256)
    if first_line.startswith(b"#!") and b"python" in first_line:
        return after_dashes and os.access(word, os.X_OK)
    return first_line.startswith((b"#!", b"\x7fELF")) or word.endswith((".sh", ".bash", ".sbatch"))


def find_command(word: str, folder: str = ".", search_path: str | None = None) -> str:
    """The file that runs for this word: one on the search path, or else a path from `folder`. Raises InputError."""
    if os.sep not in word and (found := shutil.which(word, path=search_path)):
        return found
    path = os.path.join(folder, word)
    if not os.path.isfile(path):
        where = "there is no such file" if os.sep in word else "it is not on PATH"
        raise InputError(f"cannot run the command {word!r}: {where}. Check its spelling, or give its path.")
    if not os.access(path, os.X_OK):
        raise InputError(f"{word} is not executable. Run `chmod +x {word}`, or name its interpreter: bash {word}")
    return os.path.join(".", word)
