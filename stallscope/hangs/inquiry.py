"""Gets a process's stacks: from its own thread, or where that cannot run, out of its memory with py-spy.

Neither way sends a signal or stops the process, so no system call of the script's is interrupted.
"""

import json
import os
import selectors
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from stallscope.schema.hangs import Thread
from stallscope.schema.inquiry import Answer, pipe_path
from stallscope.store.stacks.frames import Frame

from . import kernel
from .stacks import frames_of, thread_of

_PATIENCE_S = 0.6
_PY_SPY_PATIENCE_S = 10


class Reply(NamedTuple):
    answer: Answer
    dumps: list[bytes]


class Stack(NamedTuple):
    name: str
    native_id: int | None
    frames: list[Frame]
    holds_gil: bool = False

    def described(self, pid: int, *, running: bool) -> Thread:
        """In a process whose Python cannot run, every thread seems to wait for a lock."""
        return thread_of(self.name, self.frames, kernel.doing(pid, self.native_id) if running else None, self.holds_gil)


class Unreadable(Exception):
    """Says why a process's stacks cannot be read from outside."""


def ask(spool: Path, pids: Collection[int]) -> dict[int, Reply]:
    """The replies of those that answer in time."""
    received, replies = {pid: bytearray() for pid in pids}, {}
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.PollSelector())
        for pid in pids:
            with suppress(OSError):
                descriptor = os.open(pipe_path(spool, pid), os.O_RDONLY | os.O_NONBLOCK)
                stack.callback(os.close, descriptor)
                selector.register(descriptor, selectors.EVENT_READ, pid)
        give_up = time.monotonic() + _PATIENCE_S
        while selector.get_map() and (ready := selector.select(give_up - time.monotonic())):
            for key, _ in ready:
                with suppress(BlockingIOError):
                    received[key.data] += (chunk := os.read(key.fd, 1 << 20))
                    if not chunk or chunk.endswith(b"\n"):
                        selector.unregister(key.fd)
    for pid, line in received.items():
        with suppress(ValueError):  # the rest of an answer that came too late for the last question
            answer, *dumps = bytes(line).split(b"\t")
            if line.endswith(b"\n") and answer.startswith(b'{"threads"'):
                replies[pid] = Reply(json.loads(answer), dumps)
    return replies


def stacks_in(answer: Answer) -> list[Stack]:
    return [Stack(each["name"], each["native_id"], frames_of(each["frames"])) for each in answer["threads"]]


def stacks_from_outside(pid: int) -> list[Stack]:
    """The main thread's comes first. One of the tracer's own threads has no frames, and is kept if it holds the GIL."""
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PY_SPY_PATIENCE_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unreadable(f"py-spy did not run: {error}") from None
    try:
        threads = json.loads(done.stdout)
    except ValueError:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise Unreadable(f"py-spy said: {said.rstrip('.')}") from None
    stacks = [
        Stack(
            thread["thread_name"] or "unnamed",
            thread["os_thread_id"],
            frames_of((each["filename"], each["line"], each["name"], None) for each in reversed(thread["frames"])),
            thread["owns_gil"],
        )
        for thread in threads
    ]
    stacks.sort(key=lambda stack: stack.native_id != pid)
    return [stack for stack in stacks if stack.frames or stack.holds_gil or stack.native_id == pid]
