"""The transports that NCCL really connected with, and how long it took to start. Only its log says."""

import os
import re
import socket
from pathlib import Path

_TRANSPORT = re.compile(r"Channel \d+.* -> .* via (P2P|SHM|NET|COLLNET)(/[A-Za-z_]\w*)?(\S*/GDRDMA)?")
_INIT_S = re.compile(r"Init timings.*? total (\d+\.\d+)")
_MOST_BYTES = 16 * 2**20


class NcclLog:
    def __init__(self, own_path: Path) -> None:
        self._own_path = own_path
        self._path: Path | None = None

    def prepare(self) -> None:
        """Before NCCL starts. Logging that the user has set up is read if it can be, and never redirected."""
        level, file = os.environ.get("NCCL_DEBUG", "").upper(), os.environ.get("NCCL_DEBUG_FILE")
        if file:
            self._path = Path(file.replace("%h", socket.gethostname().split(".")[0]).replace("%p", str(os.getpid())))
        elif level in ("", "VERSION"):
            self._path = self._own_path
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=str(self._path))

    def read(self) -> str:
        if self._path is None or not self._path.is_file():
            return ""
        with self._path.open(errors="replace") as file:
            return file.read(_MOST_BYTES)


def transports(log: str) -> list[str]:
    return sorted({kind + name + ("/GDRDMA" if direct else "") for kind, name, direct in _TRANSPORT.findall(log)})


def init_ns(log: str) -> int | None:
    """Of the first communicator. NCCL logs it from version 2.23."""
    return round(float(found[1]) * 1e9) if (found := _INIT_S.search(log)) else None
