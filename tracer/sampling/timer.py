"""A timer on one thread's CPU clock, whose signal the script never notices.

It is a POSIX timer of our own, so `alarm` and `setitimer` stay the script's. A CPU clock stands still while its thread
is blocked, so the signal interrupts no system call. And SIGURG is ignored by default, so it is harmless once its
handler is gone, as in an interpreter that is shutting down.
"""

import ctypes
import functools
import signal
import struct
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

SIGNAL = signal.SIGURG
_SIGEV_THREAD_ID = 4
_SIGEVENT = struct.Struct("Piii44x")  # value, signal, kind of notification, thread
_ITIMERSPEC = struct.Struct("4l")

Handler = Callable[[int, FrameType | None], None]


class CpuTimer:
    """`on` is false where there can be no such timer: off the main thread, or where the script needs the signal."""

    def __init__(self, handler: Handler) -> None:
        self.on = False
        self._id = ctypes.c_void_p()
        if threading.current_thread() is not threading.main_thread() or not _signal_is_free():
            return
        event = _SIGEVENT.pack(0, SIGNAL, _SIGEV_THREAD_ID, threading.get_native_id())
        self._library = ctypes.CDLL("librt.so.1")
        if self._library.timer_create(time.CLOCK_THREAD_CPUTIME_ID, event, ctypes.byref(self._id)):
            return
        signal.signal(SIGNAL, handler)
        signal.siginterrupt(SIGNAL, False)
        self.on = True
        self._give_way("signal", lambda signalnum, handler: signalnum == SIGNAL)
        self._give_way("set_wakeup_fd", lambda fd, **_: fd >= 0)  # as asyncio does; each signal would be written to it

    def repeat(self, interval_ns: int) -> None:
        """Send the signal each time that the thread has run for this long. 0 stops that."""
        if self.on:
            self._library.timer_settime(self._id, 0, _ITIMERSPEC.pack(*divmod(interval_ns, 10**9) * 2), None)

    def stop(self) -> None:
        self.repeat(0)
        self.on = False

    def _give_way(self, name: str, conflicts: Callable[..., bool]) -> None:
        """Stop before a call of this function of `signal` would let the script see the timer."""
        original = getattr(signal, name)

        @functools.wraps(original)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if self.on and conflicts(*args, **kwargs):
                self.stop()
            return original(*args, **kwargs)

        setattr(signal, name, checked)


def _signal_is_free() -> bool:
    """A forked worker inherits the rank's handler, or the script's."""
    handler = signal.getsignal(SIGNAL)
    return handler == signal.SIG_DFL or getattr(handler, "__module__", "").startswith(__package__)
