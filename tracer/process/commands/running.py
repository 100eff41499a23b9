"""Runs the command that `trace` was given, as a shell would, and says if it had no rank."""

import os
import signal
from pathlib import Path

from stallscope.host import reap
from stallscope.store.layout import RunFolder

from ..shielding import attempt, warn
from ..signals import Relay
from .following import NO_RANK

_LISTING_PATIENCE_S = 10.0


def run_command(path: str, words: list[str], env: dict[str, str], run: RunFolder) -> int:
    """Its exit code, or -N after signal N. Each signal reaches it once."""
    relay = Relay()
    before = _rank_records(run)
    if (pid := os.fork()) == 0:
        reap.die_with_parent()
        relay.restore()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a program would inherit that
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execve(path, words, env)
        except OSError as error:
            warn(f"cannot run {words[0]}: {error.strerror}. A script needs a first line such as #!/bin/sh.")
        os._exit(126)
    relay.start_witness()
    code = relay.wait_for(pid)
    if not code and before is not None and _rank_records(run) == before:
        warn(NO_RANK)
    return code


def _rank_records(run: RunFolder) -> set[Path] | None:
    """None where the storage fails."""
    found: set[Path] = set()
    error = attempt(lambda: found.update(*(trial.rank_records() for trial in run.trials())), _LISTING_PATIENCE_S)
    return None if error else found
