"""A link with latency, made without netem: the two hosts' packets pass through TUN devices and this process."""

import fcntl
import os
import select
import signal
import struct
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks.hosts import Host, Network

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MTU = 65000


def _device(host: Host, peer: Host) -> int:
    def made() -> int:
        host.enter()
        descriptor = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", b"far", _TUN_WITHOUT_HEADER))
        return descriptor

    with ThreadPoolExecutor(1) as thread:  # which alone enters the host
        descriptor = thread.submit(made).result()
    host.configure("ip", f"link set far mtu {_MTU} up", f"route add {peer.address}/32 dev far src {host.address}")
    return descriptor


def _forward(one: int, other: int, delay_s: float) -> None:
    Path("/proc/self/timerslack_ns").write_text("1")
    packets: deque[tuple[float, int, bytes]] = deque()
    while True:
        pause = max(0.0, packets[0][0] - time.monotonic()) if packets else None
        for source in select.select([one, other], [], [], pause)[0]:
            packets.append((time.monotonic() + delay_s, one + other - source, os.read(source, _MTU)))
        while packets and packets[0][0] <= time.monotonic():
            os.write(*packets.popleft()[1:])


@contextmanager
def delayed(network: Network, delay_s: float) -> Iterator[None]:
    devices = _device(*network.hosts), _device(*network.hosts[::-1])
    if not (pid := os.fork()):
        try:
            _forward(*devices, delay_s)
        finally:
            os._exit(1)
    for descriptor in devices:
        os.close(descriptor)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
