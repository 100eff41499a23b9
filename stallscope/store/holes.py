"""Frees the part of a spool file that has been stored, while its writers go on appending."""

import ctypes
from contextlib import suppress
from pathlib import Path

_KEEP_SIZE_AND_PUNCH_HOLE = 0x01 | 0x02
_PAGE_BYTES = 4096


def free_before(path: Path, offset: int) -> None:
    """The file keeps its size and its last page. A file system without holes, such as NFS 3, frees nothing."""
    if (length := (offset // _PAGE_BYTES - 1) * _PAGE_BYTES) > 0:
        with suppress(OSError), path.open("r+b") as file:
            span = ctypes.c_int64(0), ctypes.c_int64(length)
            ctypes.CDLL(None).fallocate(file.fileno(), _KEEP_SIZE_AND_PUNCH_HOLE, *span)
