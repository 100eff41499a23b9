"""Under `trace`, the launcher's process forks the rank and stays beside it.

So the trace is stored however the rank ends, the node is sampled without taking the rank's GIL, and no worker is left.
"""

import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stallscope.errors import StallscopeError
from stallscope.host import reap
from stallscope.redact import Redactor
from stallscope.schema.records import RankRecord, RankSpec
from stallscope.store.files import read_json, write_json
from stallscope.store.layout import TrialFolder

from .. import place
from ..recording import identity
from .rank import run_rank

_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Ending(NamedTuple):
    returncode: int
    at_ns: int


def supervise(spec: RankSpec, trial: TrialFolder, extra: RankRecord, redactor: Redactor) -> int:
    """Run the rank, store its trace with `extra` in its record, and return its exit code: -N after signal N."""
    inherited = set(reap.descendants())  # the shell's, such as the `tee` in `> >(tee log)`
    pid = _fork_rank(spec)
    here = place.current()
    with suppress(OSError):
        write_json(trial.rank_record(here.rank), identity.new_record(pid))

    from stallscope.host.sampler import NodeSampler

    pids = {here.rank: pid}
    sampler = NodeSampler(pids) if here.local_rank == 0 else None
    if sampler:
        sampler.start()
        finder = threading.Timer(1.0, _find_local_ranks, (trial, here, pids))
        finder.daemon = True
        finder.start()
    returncode = _wait_for(pid)
    ended_at = time.time_ns()
    reap.kill_descendants(inherited)
    if sampler:
        sampler.stop()
    try:
        code = _store(spec, trial, Ending(returncode, ended_at), extra, redactor)
        if sampler:
            sampler.save(trial)
    except OSError as error:
        reason = error.strerror or error
        raise StallscopeError(
            f"cannot store the trace in {trial.path}: {reason}. It is kept in {spec.spool}."
        ) from None
    return code


def _at_terminal() -> bool:
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _fork_rank(spec: RankSpec) -> int:
    """The rank gets a process group of its own, so that it sees each signal once, unless it needs the terminal."""
    at_terminal = _at_terminal()
    reap.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    if (pid := os.fork()) == 0:
        try:
            reap.die_with_parent()
            if not at_terminal:
                os.setpgid(0, 0)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
            run_rank(spec)
        except StallscopeError as error:
            print(f"error: {error}", file=sys.stderr, flush=True)
            os._exit(error.exit_code)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def forward(number: int, frame: Any) -> None:
        if not (at_terminal and number in (signal.SIGINT, signal.SIGQUIT)):  # the terminal sent it to both
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    for number in _FORWARDED:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
    return pid


def _wait_for(pid: int) -> int:
    while True:
        ended, status = os.wait()  # orphans of the rank come to this process too
        if ended == pid:
            for number in _FORWARDED:
                signal.signal(number, signal.SIG_IGN)  # storing the trace takes a moment, and must not be cut short
            return os.waitstatus_to_exitcode(status)


def _find_local_ranks(trial: TrialFolder, here: place.Place, pids: dict[int, int]) -> None:
    for rank in range(here.rank + 1, here.rank + (here.ranks_per_node or 1)):
        with suppress(OSError, ValueError, KeyError):
            pids[rank] = read_json(trial.rank_record(rank))["pid"]


def _withdraw_claim(path: Path) -> None:
    with suppress(OSError, ValueError):
        if "parent_pid" not in read_json(path):
            path.unlink()


def _store(spec: RankSpec, trial: TrialFolder, end: Ending, extra: RankRecord, redactor: Redactor) -> int:
    from stallscope.store import spool

    rank = place.current().rank
    code = spool.exit_code(Path(spec.spool), rank, end.returncode)
    if spool.rank_record(Path(spec.spool), rank) is None and not code:  # the script started ranks with other numbers
        _withdraw_claim(trial.rank_record(rank))
    for record in spool.collect(Path(spec.spool), trial):
        if record["rank"] == rank and record["state"] == "running":  # it died with no chance to say so
            record["state"] = "failed" if code else "finished"
            if code:
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
                record["error"] = {"type": "Killed", "message": f"the process {how}", "time_ns": end.at_ns}
        effective = record["effective"] | extra.get("effective", {})
        write_json(trial.rank_record(record["rank"]), redactor.record({**record, **extra, "effective": effective}))
    return code
