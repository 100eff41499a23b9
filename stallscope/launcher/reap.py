"""Ending every process below this one, also those that left their session or lost their parent."""

import contextlib
import ctypes
import os
import signal
import time
from collections import defaultdict
from pathlib import Path

from stallscope.machine import read_text

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36
_PATIENCE_S = 20  # a process stuck in a driver or on a dead mount cannot be killed until the kernel lets go


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def adopt_orphans() -> None:
    """Orphans below this process become its children, so that `descendants` finds them."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def descendants() -> list[int]:
    children = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := read_text(f"/proc/{name}/stat").rpartition(")")[2].split():
            children[int(fields[1])].append(int(name))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def exited_children() -> dict[int, int]:
    """Exit codes by process id, negative for a signal."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def kill_descendants() -> set[int]:
    """Return once none is left, with the ids of those that were killed."""
    killed: set[int] = set()
    deadline = time.monotonic() + _PATIENCE_S
    while (alive := descendants()) and time.monotonic() < deadline:
        for pid in alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        killed.update(alive)
        time.sleep(0.005)
        exited_children()
    return killed


def remove_shared_memory(pids: set[int]) -> None:
    """A killed loader leaves torch_PID_* behind, which would fill /dev/shm for the next trial."""
    for path in Path("/dev/shm").glob("torch_*_*"):
        if path.name.split("_")[1] in map(str, pids):
            with contextlib.suppress(OSError):
                path.unlink()
