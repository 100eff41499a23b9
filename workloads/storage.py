"""Where a workload's data set lies, and generating it there when it has none."""

import argparse
import fcntl
import os
from collections.abc import Callable
from pathlib import Path

UNFINISHED = ".unfinished"


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stallscope" / name


def generate_once(folder: Path, generate: Callable[[Path], None]) -> None:
    """Fill a missing or empty folder. Of several ranks one does it and the others wait; a killed attempt is redone."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        marker = folder / UNFINISHED
        if marker.exists() or not any(folder.iterdir()):
            marker.touch()
            generate(folder)
            marker.unlink()
    finally:
        os.close(lock)


def locate(args: argparse.Namespace, name: str, generate: Callable[[Path], None]) -> Path:
    """The folder that `--data` names, or else the generated data set called `name` in the user's cache."""
    folder = cache_folder(name) if args.data is None else args.data.expanduser()
    if args.data is None or args.generate:
        try:
            generate_once(folder, generate)
        except OSError as error:
            raise SystemExit(f"cannot generate data in {folder}: {error.strerror}. Give another --data.") from None
    elif not folder.exists():
        raise SystemExit(
            f"--data {folder} does not exist. Correct the path, or add --generate to make a data set there."
        )
    return folder
