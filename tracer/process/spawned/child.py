"""A process that the script started. It is traced from its birth, and stores nothing until it proves to be a rank."""

import atexit
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stallscope.schema.commands import COMMAND_VARIABLE
from stallscope.schema.spool import trace_path

from ... import place
from ...hangs.responder import respond_for_rank
from ...overrides.process import prepare
from ...recording import session as sessions
from ...recording import stopping
from ...recording.session import Session
from ...sampling.subjects import sample_rank
from .. import agreement, ending, lifecycle
from .lineage import ENOUGH, Lineage

_PLACED_BY_RANK = ("nodes", "ranks_per_node", "cpu.affinity")

_this: "Child | None" = None


class Child:
    def __init__(self, session: Session, lineage: Lineage) -> None:
        self._session, self._lineage = session, lineage
        self._is_rank = self._told_parent = False
        self._code = 0
        session.record["pid"] = os.getpid()
        session.recorder.may_write = lambda: self._is_rank
        session.unmeasured_step = self._give_up
        session.before_joining, session.after_joining = [self._joining], [self._joined]
        agreement.install(session)
        session.before_record_is_saved.append(self._saving)

    def run(self, program: Callable[[], None]) -> None:
        try:
            program()
        except BaseException as error:
            self._conclude(error)
            if self._code or not self._session.stopping:
                raise
        else:
            self._conclude(None)

    def _conclude(self, error: BaseException | None) -> None:
        if self._is_rank and os.getpid() == self._session.record["pid"]:
            self._code = lifecycle.conclude(self._session, error, time.time_ns())

    def leave(self) -> None:
        if self._is_rank and os.getpid() == self._session.record["pid"] and not lifecycle.ends_alone(self._session):
            ending.leave(self._code)

    def _give_up(self) -> None:
        self._session.active = False

    def _joining(self, init_method: str | None) -> None:
        if self._lineage.place.local_rank:  # the launcher started several copies, and each would start all the ranks
            self._tell_parent()
            raise stopping.StopTraining
        self._lineage.choose_store(init_method)

    def _joined(self, rank: int, world_size: int) -> None:
        session, launched = self._session, self._lineage.place
        if self._is_rank:
            return
        if trace_path(Path(session.spec.spool), rank).exists():  # an earlier set of ranks has trained
            self._give_up()
            return
        copies = launched.ranks_per_node or 1
        local_ranks = min(max(1, world_size * copies // launched.world_size), world_size)
        session.record.update(
            {
                "rank": rank,
                "local_rank": rank % local_ranks,
                "host": socket.gethostname(),
                "parent_pid": self._lineage.pid,
            }
        )
        self._is_rank, session.unmeasured_step = True, None
        os.environ.pop(COMMAND_VARIABLE, None)
        sample_rank(session)
        respond_for_rank(session)
        self._place(place.Place(rank, world_size, rank % local_ranks, local_ranks, -(-world_size // local_ranks)))
        if copies > 1 and not rank % local_ranks:
            session.recorder.note("the script starts its own ranks, so only one copy of it went on to train on a node")

    def _place(self, here: place.Place) -> None:
        """Settle the settings that depend on a rank's place, which only now is known."""
        settings = {key: value for key, value in self._session.spec.settings.items() if key in _PLACED_BY_RANK}
        if "cpu.affinity" in settings:
            os.sched_setaffinity(0, self._lineage.cores)
        place.settle(here)
        prepare(settings, self._session.record["effective"])

    def _saving(self) -> None:
        if self._session.stopping and self._is_rank:
            self._tell_parent()

    def _tell_parent(self) -> None:
        if not self._told_parent:
            self._told_parent = True
            with suppress(ProcessLookupError):
                os.kill(self._lineage.pid, ENOUGH)


def arrive(lineage: Lineage) -> Child:
    """Start tracing in a new interpreter, before it loads the script."""
    global _this
    for preparation in lineage.preparations:
        preparation()
    session = lifecycle.new_session(lineage.spec)
    _this = Child(session, lineage)
    session.created_at = lineage.started_ns
    session.record["startup_ns"].update(lineage.startup_ns)
    atexit.register(_this.leave)  # the last to run
    lifecycle.attach(session)
    return _this


def run_process(process: Any, lineage: Lineage) -> None:
    """Stands in for the `run` method of a `multiprocessing.Process`."""
    del process.run
    if (child := _this) is None:  # forked, so the parent's probes are all in place
        assert sessions.current
        sessions.current.resume_after_fork()
        child = Child(sessions.current, lineage)
    child.run(process.run)
