"""Taking from a process what containers take. As a command: `container.py mounts[,landlock] COMMAND...`."""

import ctypes
import errno
import os
import platform
import struct
import sys

# unshare, mount and Landlock's first call
_CALLS = {"x86_64": {"mounts": (272, 165), "landlock": (444,)}, "aarch64": {"mounts": (97, 40), "landlock": (444,)}}
SUPPORTED = platform.machine() in _CALLS
_libc = ctypes.CDLL(None)


def prctl(*arguments):
    assert _libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:5])) == 0


def forbid(*features):
    """With a seccomp filter, as Docker's default profile does."""
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    program = [(load_number, 0, 0, 0)]
    for number in (number for feature in features for number in _CALLS[platform.machine()][feature]):
        program += [(jump_if_equal, 0, 1, number), (give, 0, 0, 0x50000 | errno.EPERM)]
    program.append((give, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    prctl(38, 1)  # no new privileges
    prctl(22, 2, ctypes.addressof(header))


def drop_admin():
    """Root stays root, without CAP_SYS_ADMIN and CAP_IPC_LOCK."""
    header, sets = struct.pack("Ii", 0x20080522, 0), ctypes.create_string_buffer(24)
    assert _libc.capget(header, sets) == 0
    kept = struct.unpack("6I", sets.raw)
    for capability in (14, 21):
        prctl(24, capability)  # for the programs that it starts too
    low = kept[0] & ~(1 << 14 | 1 << 21)
    assert _libc.capset(header, struct.pack("6I", low, low, 0, *kept[3:])) == 0


if __name__ == "__main__":
    forbid(*sys.argv[1].split(","))
    os.execvp(sys.argv[2], sys.argv[2:])
