"""Passes bytes between pairs of sockets, each after a fixed delay: `python relay.py SECONDS FD FD [FD FD ...]`.

It is a process of its own, so that it needs no rank's GIL, and it ends when all its connections have.
"""

import contextlib
import os
import select
import socket
import sys
import time
from collections import deque

_CHUNK_BYTES = 1 << 20
_MOST_IN_FLIGHT_BYTES = 256 << 20


class Lane:
    """One direction of a connection. An empty chunk is its end."""

    def __init__(self, source: socket.socket, sink: socket.socket, delay_s: float) -> None:
        self.source, self.sink, self._delay_s = source, sink, delay_s
        self.chunks: deque[tuple[float, memoryview]] = deque()
        self.held_bytes = 0
        self.receiving = True

    def receive(self) -> None:
        due = time.monotonic() + self._delay_s
        try:
            data = self.source.recv(_CHUNK_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self.chunks.append((due, memoryview(data)))
        self.held_bytes += len(data)
        self.receiving = bool(data)

    def deliver(self) -> None:
        while self.chunks and self.chunks[0][0] <= time.monotonic():
            due, data = self.chunks.popleft()
            if not data:
                with contextlib.suppress(OSError):
                    self.sink.shutdown(socket.SHUT_WR)
                return
            try:
                sent = self.sink.send(data, socket.MSG_DONTWAIT)
            except BlockingIOError:
                sent = 0
            except OSError:  # its reader is gone, as the other direction will tell
                sent = len(data)
            self.held_bytes -= sent
            if sent < len(data):
                self.chunks.appendleft((due, data[sent:]))
                return


def relay(lanes: list[Lane]) -> None:
    while lanes := [lane for lane in lanes if lane.receiving or lane.chunks]:
        now = time.monotonic()
        sources = {lane.source: lane for lane in lanes if lane.receiving and lane.held_bytes < _MOST_IN_FLIGHT_BYTES}
        blocked = [lane.sink for lane in lanes if lane.chunks and lane.chunks[0][0] <= now]
        pauses = [lane.chunks[0][0] - now for lane in lanes if lane.chunks and lane.chunks[0][0] > now]
        # Unlike poll and epoll, select takes a timeout of less than a millisecond.
        for source in select.select(list(sources), blocked, [], min(pauses, default=None))[0]:
            sources[source].receive()
        for lane in lanes:
            lane.deliver()


def main(delay_s: str, *descriptors: str) -> None:
    if os.fork():  # so that the rank has no child to wait for
        return
    with contextlib.suppress(OSError), open("/proc/self/timerslack_ns", "w") as slack:
        slack.write("1")
    sockets = []
    for descriptor in map(int, descriptors):  # low numbers, as select needs
        sockets.append(socket.socket(fileno=os.dup(descriptor)))
        os.close(descriptor)
    pairs = list(zip(sockets[::2], sockets[1::2], strict=True))
    relay([Lane(*ends, float(delay_s)) for pair in pairs for ends in (pair, pair[::-1])])


if __name__ == "__main__":
    main(*sys.argv[1:])
