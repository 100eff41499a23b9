"""Under `trace`, the launcher's process forks the rank and stays beside it.

So the trace is stored however the rank ends, and the node is sampled without taking the rank's GIL.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from stallscope.host import reap
from stallscope.store.spool_records import read_records

from ..hangs.watchdog import EXIT_CODE, Watchdog
from .keeper import Ending, Keeper
from .signals import Relay


def supervise(program: Callable[[], NoReturn], spool: Path, keeper: Keeper, watchdog: Watchdog) -> int:
    """Run `program` in a child, have its trace stored, and return its exit code: -N after signal N.

    The child leaves through this function too, by SystemExit or KeyboardInterrupt, so that its interpreter is
    finalised. No caller may clean up in a `finally` or a `with` block.
    """
    inherited = set(reap.descendants())  # the shell's, such as the `tee` in `> >(tee log)`
    reap.adopt_orphans()
    relay = Relay()
    if (pid := os.fork()) == 0:
        reap.die_with_parent()
        relay.restore()
        program()
    relay.start_witness()
    keeper.start(pid)
    watchdog.start(pid)
    code = relay.wait_for(pid)
    ended_at = time.time_ns()
    watchdog.stop(ended_well=not code and not relay.signalled)
    if watchdog.ended_rank:
        code = EXIT_CODE
        reap.kill_descendants(inherited | _detached())  # its loader workers may be stuck too
    elif (records := read_records(spool)) and all(record["state"] == "stopped" for record in records):
        code = max(code, 0)  # we stopped it: gloo can abort or hang in a teardown right after a step
        reap.kill_descendants(inherited | _detached())  # the script had no chance to end its helpers
    keeper.finish(Ending(code, ended_at, relay.signalled, relay.terminated_at_ns))
    return code


def _detached() -> set[int]:
    """The descendants that have left this session, as a process does that is meant to outlive the job."""
    found = set()
    for pid in reap.descendants():
        with suppress(OSError):
            if os.getsid(pid) != os.getsid(0):
                found.add(pid)
    return found
