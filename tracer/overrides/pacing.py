"""A bandwidth cap with no privilege and no state on the host: the kernel paces this rank's own sockets.

The kernel's cap is for one socket, and a link is shared. A ring all-reduce under gloo sends on one socket at a time,
but NCCL's channels and an all-to-all send on several. So a thread watches how many sockets have data waiting at
once, on this rank and on the others of its node, and divides the rate among them. It also finds late sockets.
"""

import contextlib
import itertools
import os
import socket
import statistics
import struct
import threading
import zlib
from collections import deque

from ..place import Place
from ..sampling.threads import signals_blocked
from . import tcp

_TICK_S = 0.02
_TICKS_PER_SEARCH = 10
_BUSY_BYTES = 16 * 1024  # more than a control message


class Pacer:
    def __init__(self, bits_per_s: float, here: Place, guard: contextlib.AbstractContextManager) -> None:
        """Make it before the first process group. `guard` takes any failure of its thread."""
        several_nodes = (here.nodes or 1) > 1
        self.scope = "between nodes" if several_nodes else "between ranks"
        if here.ranks_per_node is None:
            self.scope += ", because the launcher does not say which ranks share a node"
        self._rate = bits_per_s
        self._place = here
        self._spares_host = several_nodes and (here.ranks_per_node or 1) > 1
        self._earlier = set(tcp.connections())
        self._sockets: list[int] = []
        self._senders = 1
        self._neighbours: _Neighbours | None = None
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._watch, args=(guard,), name="stallscope-pacer", daemon=True)

    def start(self, *, meshed: bool = True) -> None:
        """Call it after each new process group, so that its first message is capped too.

        `meshed`: the group has connected to every rank, as gloo does. NCCL may have reached only two neighbours.
        """
        first = self._thread.ident is None
        if first and self._spares_host:
            made = set(tcp.connections()) - self._earlier
            if meshed and made and all(map(tcp.stays_on_host, made)):
                self._spares_host = False
                self.scope = "between all ranks, because the nodes share one address"
            else:
                self._neighbours = _Neighbours(self._place)
        self._pace_all()
        if first:
            with signals_blocked():
                self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        with self._lock:
            for fd in self._sockets:
                tcp.pace(fd, None)

    def _pace_all(self) -> None:
        with self._lock:
            if not self._stopped.is_set():
                self._sockets = [fd for fd in tcp.connections() if not (self._spares_host and tcp.stays_on_host(fd))]
                for fd in self._sockets:
                    tcp.pace(fd, self._rate / self._senders)

    def _watch(self, guard: contextlib.AbstractContextManager) -> None:
        recent = deque([1, 1, 1], maxlen=3)  # their median outlasts one short broadcast
        with guard:
            for tick in itertools.count(1):
                if self._stopped.wait(_TICK_S):
                    return
                busy = sum((tcp.unsent_bytes(fd) or 0) > _BUSY_BYTES for fd in self._sockets)
                nearby = self._neighbours.exchange(busy) if self._neighbours else 0
                if busy:
                    recent.append(busy + nearby)
                senders = statistics.median_low(recent)
                if senders != self._senders or tick % _TICKS_PER_SEARCH == 0:
                    self._senders = senders
                    self._pace_all()


class _Neighbours:
    """Swaps counts of busy sockets with the other ranks of this node, over sockets that leave no file behind."""

    _MESSAGE = struct.Struct("HH")

    def __init__(self, here: Place) -> None:
        # Several torchrun agents may share a host. Other launchers need not give a node consecutive ranks.
        node = os.environ.get("GROUP_RANK", socket.gethostname())
        job = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID")]
        prefix = f"\0stallscope-pacer-{zlib.crc32(repr((job, node)).encode())}"
        names = [f"{prefix}-{rank}" for rank in range(here.ranks_per_node or 1)]
        self._rank = here.local_rank
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.bind(names.pop(self._rank))
        self._others = names
        self._counts: dict[int, int] = {}
        self._told = 0

    def exchange(self, busy: int) -> int:
        for name in self._others if busy or self._told else ():
            with contextlib.suppress(OSError):  # that rank has not started yet, or has ended
                self._socket.sendto(self._MESSAGE.pack(self._rank, busy), name)
        self._told = busy
        heard = {}
        with contextlib.suppress(BlockingIOError):
            while True:
                rank, count = self._MESSAGE.unpack(self._socket.recv(self._MESSAGE.size))
                heard[rank] = count
        current, self._counts = self._counts | heard, heard  # a count lasts two ticks, as the ranks' ticks drift
        return sum(current.values())
