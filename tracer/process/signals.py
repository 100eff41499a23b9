"""Passes signals from the supervisor on to its rank, so that the rank gets each exactly once.

Some senders signal the launched process alone. Others signal its whole group or job, as a terminal, torchrun and Slurm
do, and so reach the rank themselves. A second child, which no sender knows by its id, tells the two apart.
"""

import os
import signal
import socket
import time
from contextlib import suppress
from typing import NoReturn

from stallscope.host import reap

_NAMES = ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU")
_AWAITED = {signal.Signals[f"SIG{name}"] for name in (*_NAMES, "CHLD")}
_BROADCAST_S = 0.1  # for a sender to go through all processes of a job


class Relay:
    def __init__(self) -> None:
        """Make it before the rank is forked and before any thread starts. From then on signals wait for `wait_for`."""
        self.signalled = False
        self.terminated_at_ns: int | None = None  # when the first SIGTERM came
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit codes are lost
        self._witness: socket.socket | None = None

    def restore(self) -> None:
        """In the rank: signals are as the launcher left them."""
        signal.signal(signal.SIGCHLD, self._on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def start_witness(self) -> None:
        """Call it after the rank is forked, and before any thread starts."""
        with suppress(OSError):  # without it, every signal is passed on
            ours, theirs = socket.socketpair()
            with theirs:
                if os.fork() == 0:
                    _witness(theirs)
            self._witness = ours

    def wait_for(self, pid: int) -> int:
        """Until the rank ends. Gives its exit code, or -N after signal N. Later signals stay blocked."""
        while pid not in (codes := reap.exited_children()):  # the rank's orphans come to this process too
            if (number := signal.sigwait(_AWAITED)) != signal.SIGCHLD:
                self._note(number)
                if not self._was_broadcast(number):
                    os.kill(pid, number)
        for number in signal.sigpending() & _AWAITED - {signal.SIGCHLD}:
            self._note(number)
        if self._witness:
            self._witness.close()
        return codes[pid]

    def _note(self, number: int) -> None:
        self.signalled = True
        if number == signal.SIGTERM and self.terminated_at_ns is None:
            self.terminated_at_ns = time.time_ns()

    def _was_broadcast(self, number: int) -> bool:
        with suppress(OSError):
            if self._witness:
                self._witness.send(bytes([number]))
                return self._witness.recv(1) == b"y"
        return False


def _witness(supervisor: socket.socket) -> NoReturn:
    """Answers whether it has got a signal too, until the supervisor is gone."""
    try:
        os.closerange(0, supervisor.fileno())
        os.closerange(supervisor.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        while asked := supervisor.recv(1):
            supervisor.send(b"y" if signal.sigtimedwait(asked, _BROADCAST_S) else b"n")
    finally:
        os._exit(0)
