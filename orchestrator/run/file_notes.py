"""What a trial's record, and the user, are told about the guard of their files."""

import re
from collections.abc import Collection
from typing import get_args

from stallscope.schema.records import Failure, FileGuard

from ..node.actor import Ready

_KEEP = "list its path under `writable` in the sweep file, or give --writable PATH"
_REFUSED_BY_AN_OVERLAY = (
    r"Read-only file system|Invalid cross-device link|Device or resource busy|Value too large for defined data type"
)
# torch, SQLite and HDF5 do not always pass on the system's words.
_REFUSED_BY_LANDLOCK = (
    r"Permission denied|Invalid cross-device link|cannot be opened|readonly database|nable to (open|create)"
)
_REFUSED = {"overlay": re.compile(_REFUSED_BY_AN_OVERLAY), "landlock": re.compile(_REFUSED_BY_LANDLOCK)}


def weakest(nodes: list[Ready]) -> Ready:
    return max(nodes, key=lambda node: get_args(FileGuard).index(node.file_guard))


def warning(node: Ready) -> str | None:
    """What to say before the first trial on a node that cannot mount an overlay."""
    if node.why_no_overlay is None:
        return None
    start = f"{node.host} cannot mount an overlay ({node.why_no_overlay})"
    copy = "Trials run in a temporary copy of the working folder, with links to its large files and folders. "
    if node.file_guard == "landlock":
        return (
            f"note: {start}, so Landlock denies writes to your files. {copy * node.in_a_copy}"
            f"If the script must change a real file, {_KEEP}."
        )
    return (
        f"warning: {start} and has no Landlock, so nothing can keep the script from changing your files. "
        f"{copy * node.in_a_copy}The sweep stops at the first real file that changes, but cannot restore it."
    )


def dropped(paths: Collection[str]) -> list[str]:
    """The note for a trial whose script changed these paths in its own view."""
    text = f"the script's changes to {_some(sorted(paths))} went to a temporary folder, and were dropped"
    return [f"{text}. To keep a file, {_KEEP}"] if paths else []


def changed(paths: list[str]) -> Failure:
    message = (
        f"{_some(list(dict.fromkeys(paths)))} changed during the trial, and this machine cannot prevent or undo that. "
        f"If the change is meant, {_KEEP}"
    )
    return Failure(kind="files_changed", rank=None, host=None, message=message, log_tail="")


def explained(failure: Failure, guard: FileGuard, unshared: bool) -> Failure:
    """A crash, with what the guard may have had to do with it. `unshared`: one of several nodes dropped a file."""
    if failure["kind"] != "crash":
        return failure
    said = failure["message"].rstrip(".")
    evidence = said if " failed: " in said and "CalledProcessError" not in said else failure["log_tail"]
    if guard in _REFUSED and _REFUSED[guard].search(evidence):
        advice = (
            f"Trials may not change your files. Point the script at a new folder, or to allow a real change, {_KEEP}"
        )
        return {**failure, "kind": "write_denied", "message": f"{said}. {advice}"}
    if unshared and re.search("FileNotFoundError|No such file", evidence):
        advice = f"A file that one node writes into the working folder is not seen by the others. To share it, {_KEEP}"
        return {**failure, "message": f"{said}. {advice}"}
    return failure


def _some(paths: list[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
