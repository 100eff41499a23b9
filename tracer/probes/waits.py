"""Records each wait for a collective, with what is needed to tell transfer from starved threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from threading import get_ident

import torch

from stallscope.schema.spool import NO_PEER

from ..recording.counters import ThreadGroup
from ..recording.session import Session
from ..recording.timeline import BACKWARD, COMM, FORWARD, LOSS, NO_STALL, OPTIMIZER, RUNQ, SHORT_NS
from .groups import Collective, Groups

# Reading the counters of gloo's threads is worth its cost at one wait in this long, or where cores are short.
WATCHED_STEP_NS = 3_000_000
_CROWDED_SHARE = 0.1  # of the rank's own time, spent waiting for a core
_FEW_WAITS = 8


@dataclass(slots=True)
class Wait:
    collectives: Sequence[Collective] = ()
    start_ns: int = 0
    lead_ns: int = 0
    model_ns: int = 0
    resumed: int = 0
    total_before: int = 0
    exposed_ns: int = 0
    runq_ns: int = 0
    cpu_ns: int = 0


class Waits:
    def __init__(self, session: Session) -> None:
        self.threads = ThreadGroup()
        self.groups = Groups(session)
        # Set on a GPU. It returns true where it is another stream that waits, so that the step does not yet.
        self.left_to_side_stream: Callable[[Sequence[Collective]], bool] | None = None
        self._session, self._timeline = session, session.timeline
        self._ended_at = self._threads_read_at = self._timeline.since
        self._watching = False
        session.before_step_is_stored.append(self._decide_on_watching)

    def _decide_on_watching(self) -> None:
        timeline = self._timeline
        if waits := len(timeline.collectives):
            length = timeline.since - self._session.step_start_ns
            crowded = timeline.totals[RUNQ] > _CROWDED_SHARE * (length - timeline.totals[COMM])
            self._watching = length >= WATCHED_STEP_NS * (1 if crowded or waits <= _FEW_WAITS else waits)

    def holds_up_the_step(self) -> bool:
        """Whether a wait in this thread would, and none is being timed."""
        timeline, session = self._timeline, self._session
        if timeline.phase == COMM or session.stopping or not session.begun:
            return False
        # On a GPU the backward pass runs in autograd's own thread. Private: nothing public says whether this is it.
        return get_ident() == timeline.thread or (
            timeline.phase == BACKWARD and torch._C._current_graph_task_id() != -1
        )

    def enter(self, collectives: Sequence[Collective]) -> Wait | None:
        """A call is about to wait for these, on the host or on the current stream. Give the result to `leave`."""
        leave_to_stream = self.left_to_side_stream if collectives[-1].on_stream else None
        if leave_to_stream is not None and self.holds_up_the_step() and leave_to_stream(collectives):
            return None
        return self.enter_now(collectives)

    def enter_now(self, collectives: Sequence[Collective]) -> Wait | None:
        """The same, where it is known to be the host or the training stream that waits."""
        if (last := collectives[-1]).recorded or not self.holds_up_the_step():
            return None
        if last.peer != NO_PEER:
            self._session.awaited = last.kind, last.group.rpartition(":")[0], last.peer
        return self.begin(Wait(collectives))

    def leave(self, wait: Wait, result: object = None) -> None:
        self._session.awaited = None
        self.pause(wait)
        self.record(wait)

    def begin(self, wait: Wait) -> Wait:
        """Start a wait, or go on with a paused one."""
        timeline = self._timeline
        wait.total_before = timeline.totals[COMM]  # first: a garbage collection within the switch already adds to it
        wait.resumed = timeline.switch(COMM)
        now, totals = timeline.since, timeline.totals
        wait.start_ns, wait.lead_ns = now, max(0, now - self._ended_at - wait.exposed_ns)
        wait.model_ns = totals[FORWARD] + totals[LOSS] + totals[BACKWARD] + totals[OPTIMIZER]
        if self._watching and now - self._threads_read_at > 2 * SHORT_NS:
            self.threads.advance()
            self._threads_read_at = now
        return wait

    def pause(self, wait: Wait, *, blocking: bool = True, copying_is_compute: bool = False) -> None:
        timeline = self._timeline
        timeline.switch(wait.resumed)
        span = timeline.totals[COMM] - wait.total_before
        stall = timeline.stalls.pop(COMM, NO_STALL)
        if stall is NO_STALL:
            timeline.short_waits_ns += span * blocking
        else:
            wait.runq_ns += stall.runq_ns
            if self._watching:
                for cpu, runq in self.threads.advance():
                    wait.cpu_ns += cpu
                    wait.runq_ns += runq
                self._threads_read_at = timeline.since
            if copying_is_compute:  # DDP copies the reduced buckets back while it waits for later ones
                on_core = span - stall.runq_ns - stall.storage_ns - stall.blocked_ns
                timeline.totals[COMM] -= on_core
                timeline.totals[BACKWARD] += on_core
                span -= on_core
        wait.exposed_ns += span

    def record(self, wait: Wait) -> None:
        """Add a row for each collective. The last one has the wait's time, and its row comes first."""
        timeline, channel = self._timeline, self._session.recorder.channel
        lead, exposed, cpu = wait.lead_ns, wait.exposed_ns, wait.cpu_ns
        for each in reversed(wait.collectives):
            if each.recorded:
                continue
            each.recorded = True
            # In the order of COLLECTIVE_ROW. A sharded model's step has too many rows to make each from a dict.
            timeline.collectives.append(
                (
                    channel(each.group, each.kind, each.size),
                    wait.resumed,
                    each.seq,
                    each.payload_bytes,
                    wait.start_ns,
                    lead,
                    exposed,
                    min(wait.runq_ns, exposed),
                    cpu,
                    each.peer,
                    each.wire_bytes,
                    min(each.launched_ns, wait.start_ns),
                    wait.model_ns,
                )
            )
            lead = exposed = cpu = 0
        self._ended_at = timeline.since


@cache
def waits_of(session: Session) -> Waits:
    """The one object that the probes of the host and of the GPU share."""
    return Waits(session)
