"""How a rank is stopped once it has done the steps that were asked for."""

import signal
import sys
from contextlib import suppress

GRACE_S = 10.0


class StopTraining(SystemExit):
    """Raised into the script once its steps are done, so that its `finally` and `with` blocks run."""

    def __init__(self) -> None:
        super().__init__(0)


def arm_deadline(step_ns: int = 0) -> None:
    """Have the kernel end this process after a grace period. That works even if a hung thread holds the GIL."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    with suppress(ValueError):  # only the main thread may set a handler
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, GRACE_S + 2 * step_ns / 1e9)


def disarm_deadline() -> None:
    signal.setitimer(signal.ITIMER_REAL, 0)
