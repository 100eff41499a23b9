"""What Linux says of a process that makes no progress. All of it is readable by the process's own user."""

import mmap
import os
import platform
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

import psutil

from stallscope.host.machine import read_text
from stallscope.schema.hangs import Connections

from .stacks import FLUSHING, WAITING_FOR_A_LOCK

_PATH, _DESCRIPTOR = "path", "descriptor"
# A system call's numbers on x86-64 and on arm64, its meaning, and what its first or second argument names.
_CALLS = (
    (257, 56, "opening", _PATH),
    (262, 79, "looking up", _PATH),
    (332, 291, "looking up", _PATH),
    (217, 61, "listing", _DESCRIPTOR),
    (0, 63, "reading", _DESCRIPTOR),
    (17, 67, "reading", _DESCRIPTOR),
    (45, 207, "reading", _DESCRIPTOR),
    (1, 64, "writing to", _DESCRIPTOR),
    (18, 68, "writing to", _DESCRIPTOR),
    (44, 206, "writing to", _DESCRIPTOR),
    (74, 82, FLUSHING, _DESCRIPTOR),
    (75, 83, FLUSHING, _DESCRIPTOR),
    (73, 32, "locking", _DESCRIPTOR),
    (72, 25, "locking", _DESCRIPTOR),
    (42, 203, "connecting to a server", None),
    (61, 260, "waiting for a child process", None),
    (230, 115, "sleeping", None),
    (202, 98, WAITING_FOR_A_LOCK, None),
)
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_BY_NUMBER = {} if _COLUMN is None else {str(call[_COLUMN]): call[2:] for call in _CALLS}
_LONGEST_PATH = 4096
_ESTABLISHED = "01"
_LOST_IN_A_ROW = 3  # retransmissions or probes without an answer


class Usage(NamedTuple):
    runnable_s: float  # the main thread's time on a core or in the queue for one
    cpu_s: float  # of all threads, and of children that have ended
    moved_bytes: int


def state(pid: int) -> str:
    """The kernel's letter: T or t for a stopped process, and Z for one that has ended."""
    return read_text(f"/proc/{pid}/stat").rpartition(") ")[2][:1] or "Z"


def family(pid: int) -> list[int]:
    with suppress(psutil.Error):
        return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    return [pid]


def usage(pid: int, without_thread: int | None = None) -> Usage:
    """`without_thread` is one whose reading and writing is not the job's."""
    fields = read_text(f"/proc/{pid}/stat").rpartition(") ")[2].split()
    faulted = sum(map(int, fields[9:10])) * mmap.PAGESIZE  # as from a mapped file on NFS
    runnable_ns = sum(map(int, read_text(f"/proc/{pid}/schedstat").split()[:2]))
    moved = _moved_bytes(f"/proc/{pid}/io") - _moved_bytes(f"/proc/{pid}/task/{without_thread}/io")
    return Usage(runnable_ns / 1e9, sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK"), moved + faulted)


def _moved_bytes(path: str) -> int:
    """One long read counts in `rchar` only at its end, and in `read_bytes` as it goes."""
    counts = dict(line.split(": ") for line in read_text(path).splitlines())
    return sum(int(counts.get(name, 0)) for name in ("rchar", "wchar", "read_bytes"))


def doing(pid: int, thread: int | None) -> str | None:
    """The system call that a thread is blocked in, in words."""
    number, *arguments = read_text(f"/proc/{pid}/task/{thread}/syscall").split() or [""]
    verb, names = _BY_NUMBER.get(number, (None, None))
    if names is None:
        return verb
    with suppress(OSError, OverflowError, ValueError):
        if names == _DESCRIPTOR:
            target = os.readlink(f"/proc/{pid}/fd/{int(arguments[0], 16)}")
            return f"{verb} {target if target.startswith('/') else 'a ' + target.partition(':')[0]}"
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            path = os.pread(memory.fileno(), _LONGEST_PATH, int(arguments[1], 16)).partition(b"\0")[0]
        return f"{verb} {path.decode(errors='replace') or 'a file'}"
    return f"{verb} a file"


def connections(pid: int) -> Connections:
    sockets = set()
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                sockets.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    own, unreachable = set(), set()
    for table in ("tcp", "tcp6"):
        for row in map(str.split, read_text(f"/proc/{pid}/net/{table}").splitlines()[1:]):
            _, local, remote, status, queues, _, retransmissions, _, probes, inode = row[:10]
            if status == _ESTABLISHED and f"socket:[{inode}]" in sockets and _address(local) != _address(remote):
                own.add(_address(local))
                lost = max(int(retransmissions, 16), int(probes))
                if int(queues.partition(":")[0], 16) and lost >= _LOST_IN_A_ROW:
                    unreachable.add(_address(remote))
    own = {address for address in own if not address.startswith("127.")}
    return Connections(own=sorted(own), unreachable=sorted(unreachable), down=_down(own) if own else [])


def _down(addresses: set[str]) -> list[str]:
    """The interfaces with one of these addresses that are switched off or have no carrier."""
    with suppress(OSError):
        used = [name for name, own in psutil.net_if_addrs().items() if any(each.address in addresses for each in own)]
        return [name for name, each in psutil.net_if_stats().items() if name in used and "running" not in each.flags]
    return []


def _address(text: str) -> str:
    """/proc prints an address as 32-bit words in the host's byte order."""
    digits = text.partition(":")[0]
    packed = b"".join(struct.pack("=I", int(digits[at : at + 8], 16)) for at in range(0, len(digits), 8))
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed).removeprefix("::ffff:")
