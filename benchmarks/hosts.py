"""Hosts made of namespaces, on a switch that leads nowhere else, with links that `tc` can slow.

A process of ours holds each namespace and ends when its input closes. So nothing has a name on the real host, and
nothing stays behind, even when the caller is killed.
"""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

INTERFACE = "link0"
SUBNET = "10.213.0"
SWITCH_ADDRESS = f"{SUBNET}.254"


@dataclass(frozen=True)
class Host:
    """A network namespace with a host name of its own."""

    name: str
    address: str
    pid: int
    interface: str = INTERFACE

    @property
    def prefix(self) -> list[str]:
        """Put this before a command to run it on the host. The command keeps the process id."""
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--"]

    def enter(self) -> None:
        """Move the calling thread to the host: for a process just forked, before it opens any socket."""
        libc = ctypes.CDLL(None, use_errno=True)
        for kind in ("net", "uts"):
            with open(f"/proc/{self.pid}/ns/{kind}", "rb") as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace of {self.name}")

    def configure(self, tool: str, *commands: str) -> None:
        """Run `ip` or `tc` commands on the host."""
        done = subprocess.run(
            [*self.prefix, tool, "-batch", "-"], input="\n".join(commands) + "\n", text=True, capture_output=True
        )
        if done.returncode:
            raise OSError(f"{tool} failed on {self.name}: {done.stderr.strip()}")

    def set_rate(self, bits_per_s: float | None) -> None:
        """Limit what the host sends, or with None lift the limit. Open connections follow at once."""
        if bits_per_s is None:
            shape = "pfifo limit 10000"
        else:
            burst_bytes = max(16384, int(bits_per_s / 8 * 0.0005))  # what passes unshaped after a pause
            shape = f"tbf rate {int(bits_per_s)}bit burst {burst_bytes} limit 64mb"
        self.configure("tc", f"qdisc replace dev {self.interface} root {shape}")


class Network:
    """`with Network(2) as network:` gives `network.hosts`, named node-0, node-1, ..., and `network.switch`.

    The switch has an address too, so a command run there reaches every host from outside.
    """

    hosts: list[Host]
    switch: Host

    def __init__(self, hosts: int = 2, bits_per_s: float | None = None) -> None:
        self._count = hosts
        self._rate = bits_per_s

    def __enter__(self) -> "Network":
        with ExitStack() as stack:
            self.switch = _hold(stack, "switch", SWITCH_ADDRESS)
            self.switch.configure("ip", f"link add {INTERFACE} type bridge", *_bring_up(self.switch))
            self.hosts = [_hold(stack, f"node-{index}", f"{SUBNET}.{index + 1}") for index in range(self._count)]
            for index, host in enumerate(self.hosts):
                self.switch.configure(
                    "ip",
                    f"link add port{index} type veth peer name {INTERFACE} netns {host.pid}",
                    f"link set port{index} master {INTERFACE} up",
                )
                host.configure("ip", *_bring_up(host))
            if self._rate is not None:
                self.set_rate(self._rate)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def set_rate(self, bits_per_s: float | None) -> None:
        """Give every host's link this speed, in each direction."""
        for host in self.hosts:
            host.set_rate(bits_per_s)

    @staticmethod
    @cache
    def unavailable() -> str | None:
        if os.geteuid():
            return "network namespaces need root"
        if missing := [tool for tool in ("ip", "tc", "unshare", "nsenter") if not shutil.which(tool)]:
            return f"{', '.join(missing)} not found: install iproute2 and util-linux"
        try:
            with Network(1, 1e9):
                return None
        except OSError as error:
            return f"cannot build a shaped network: {error}"


def _bring_up(host: Host) -> list[str]:
    return ["link set lo up", f"address add {host.address}/24 dev {INTERFACE}", f"link set {INTERFACE} up"]


def _hold(stack: ExitStack, name: str, address: str) -> Host:
    script = 'echo "$0" >/proc/sys/kernel/hostname && echo ready && exec cat'
    pipe = subprocess.PIPE
    command = ["unshare", "--net", "--uts", "sh", "-c", script, name]
    holder = stack.enter_context(
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True, start_new_session=True)
    )
    stack.callback(holder.kill)
    assert holder.stdout
    if (answer := holder.stdout.readline().strip()) != "ready":
        raise OSError(f"cannot make namespaces: {answer}")
    return Host(name, address, holder.pid)
