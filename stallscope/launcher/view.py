"""The scratch view of the working folder: real folders that hold links to the user's files, so nothing is copied.

It mirrors the whole path down to the working folder, so that `../data` works too.
"""

import contextlib
import ctypes
import fcntl
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from .messages import View

SCRATCH_PREFIX = "stallscope-node-"
MAX_ENTRIES = 10_000  # a larger folder is a data set, and is not mirrored
MAX_COPY_BYTES = 64 << 20  # a larger file that is opened for update is a data set too
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar", ".pkl", ".distcp")


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def new_root(scratch: Path, workdir: str) -> str:
    """On the working folder's file system where possible, so that a checkpoint takes as long as it really does."""
    if os.stat(workdir).st_dev != scratch.stat().st_dev:
        with contextlib.suppress(OSError):
            folder = Path(tempfile.mkdtemp(prefix=f".{SCRATCH_PREFIX}", dir=workdir))
            (scratch / folder.name).symlink_to(folder)
            return os.path.realpath(folder / "view")
    return os.path.realpath(Path(tempfile.mkdtemp(dir=scratch), "view"))


def remove_scratch(scratch: Path) -> None:
    for link in scratch.glob(f".{SCRATCH_PREFIX}*"):
        shutil.rmtree(link.resolve(), ignore_errors=True)
    shutil.rmtree(scratch, ignore_errors=True)


def reset(view: View) -> None:
    """Make the view, or bring it back to what the user's folders hold now."""
    levels = [*reversed(Path(view.workdir).parents), Path(view.workdir)]
    for real, below in itertools.zip_longest(levels, levels[1:]):
        mirror = Path(view.root + str(real))
        if mirror.is_symlink():
            mirror.unlink()
        mirror.mkdir(parents=True, exist_ok=True)
        names = _names(str(real), MAX_ENTRIES if below else None) or ()
        wanted = {name for name in names if not name.startswith(f".{SCRATCH_PREFIX}")}
        present = {entry.name for entry in os.scandir(mirror) if _is_own_link(entry.path, view)}
        kept = {below.name} if below else set()
        for name in set(os.listdir(mirror)) - (present & wanted) - kept:
            _remove(mirror / name)
        for name in wanted - present - kept:
            os.symlink(real / name, mirror / name)


def written(view: View) -> list[str]:
    """The files that a trial wrote into the view, relative to the working folder."""
    paths = (os.path.join(folder, name) for folder, _, names in os.walk(view.root) for name in names)
    return sorted(os.path.relpath(path, view.root + view.workdir) for path in paths if not os.path.islink(path))


def make_private(view: View, path: str, *, content: bool | None) -> None:
    """Replace the links on the way to a path in the view, so that changing it leaves the user's files alone.

    A link at the path itself becomes a copy where `content` is true, goes where it is false, and stays for None.
    """
    with _locked(view):
        for folder in reversed(Path(path).parents):
            if is_within(str(folder), [view.root]) and not _mirror_folder(view, str(folder)):
                return
        real = _target(view, path)
        if content is None or real is None or is_within(real, view.data) or not os.path.isfile(real):
            return
        if not content:
            os.unlink(path)
        elif real.endswith(CHECKPOINT_SUFFIXES) or os.path.getsize(real) <= MAX_COPY_BYTES:
            os.replace(shutil.copy2(real, f"{view.root}.draft"), path)


def _names(folder: str, limit: int | None) -> list[str] | None:
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in itertools.islice(entries, limit)]
    except OSError:
        return None
    return None if len(names) == limit else names


def _is_own_link(path: str, view: View) -> bool:
    return os.path.islink(path) and view.root + os.readlink(path) == os.path.normpath(path)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _target(view: View, path: str) -> str | None:
    """Where a link leads, if that is out of the view."""
    real = os.path.realpath(path)
    return real if os.path.islink(path) and not is_within(real, [view.root]) else None


def _mirror_folder(view: View, path: str) -> bool:
    """Whether the path now is a folder of the view's own."""
    if (real := _target(view, path)) is None:
        return True
    if is_within(real, view.data) or (names := _names(real, MAX_ENTRIES)) is None:
        return False
    draft = f"{view.root}.{os.urandom(8).hex()}"
    os.mkdir(draft)
    for name in names:
        os.symlink(os.path.join(real, name), os.path.join(draft, name))
    if _exchange(draft, path):
        os.unlink(draft)
    else:
        os.unlink(path)
        os.rename(draft, path)
    return True


def _exchange(first: str, second: str) -> bool:
    """Swap two paths in one step, where the file system can: another rank may be reading through the link."""
    cwd, exchange = -100, 2
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(cwd, os.fsencode(first), cwd, os.fsencode(second), exchange) == 0


@contextlib.contextmanager
def _locked(view: View) -> Iterator[None]:
    with open(f"{view.root}.lock", "w") as lock:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # closing is not enough, should another thread have forked
                fcntl.flock(lock, fcntl.LOCK_UN)
