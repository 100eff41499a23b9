"""This process's TCP connections, by file descriptor.

These go through libc, because wrapping another library's descriptor in `socket.socket` can change its blocking mode.
"""

import ctypes
import os
import socket
import struct

_SO_MAX_PACING_RATE = 47
_ESTABLISHED = 1
_NOT_SENT_OFFSET = 144  # of tcpi_notsent_bytes in struct tcp_info
_NO_LIMIT = 2**64 - 1

_libc = ctypes.PyDLL(None, use_errno=True)  # keeps the GIL: each call is shorter than a hand-over


def connections() -> list[int]:
    return [fd for fd in map(int, os.listdir("/proc/self/fd")) if unsent_bytes(fd) is not None]


def unsent_bytes(fd: int) -> int | None:
    """What waits in a connection's queue, or None where this is no TCP connection."""
    info = ctypes.create_string_buffer(_NOT_SENT_OFFSET + 4)
    if _libc.getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(ctypes.c_uint(len(info)))):
        return None
    return struct.unpack_from("I", info, _NOT_SENT_OFFSET)[0] if info.raw[0] == _ESTABLISHED else None


def stays_on_host(fd: int) -> bool:
    here, there = _address(fd, "getsockname"), _address(fd, "getpeername")
    return here == there or (len(there) == 4 and there[0] == 127)


def has_lower_address(fd: int) -> bool:
    """True at exactly one end of a connection."""
    here, there = ((_address(fd, call), _name(fd, call)[2:4]) for call in ("getsockname", "getpeername"))
    return here < there


def _address(fd: int, call: str) -> bytes:
    name = _name(fd, call)
    if struct.unpack_from("H", name)[0] == socket.AF_INET:
        return name[4:8]
    return name[8:24].removeprefix(bytes(10) + b"\xff\xff")


def _name(fd: int, call: str) -> bytes:
    name = ctypes.create_string_buffer(28)
    getattr(_libc, call)(fd, name, ctypes.byref(ctypes.c_uint(len(name))))
    return name.raw


def pace(fd: int, bits_per_s: float | None) -> None:
    rate = ctypes.c_uint64(_NO_LIMIT if bits_per_s is None else max(1, round(bits_per_s / 8)))
    failed = _libc.setsockopt(fd, socket.SOL_SOCKET, _SO_MAX_PACING_RATE, ctypes.byref(rate), ctypes.sizeof(rate))
    if failed and (code := ctypes.get_errno()) and unsent_bytes(fd) is not None:  # else it has just been closed
        raise OSError(code, f"this kernel cannot pace a socket: {os.strerror(code)}")
