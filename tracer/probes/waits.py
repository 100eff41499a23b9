"""Records each wait for a collective, with what is needed to tell transfer from starved threads."""

from collections import Counter
from dataclasses import dataclass

from stallscope.schema.spool import collective_row

from ..recording.counters import ThreadGroup
from ..recording.session import Session
from ..recording.timeline import BACKWARD, COMM, NO_STALL, SHORT_NS

WATCHED_STEP_NS = 3_000_000  # shorter steps are not worth the reading of further counters


@dataclass(slots=True)
class Wait:
    start_ns: int = 0
    lead_ns: int = 0
    resumed: int = 0
    total_before: int = 0
    watched: bool = False
    exposed_ns: int = 0
    runq_ns: int = 0
    cpu_ns: int = 0


class Waits:
    def __init__(self, session: Session) -> None:
        self.threads = ThreadGroup()
        self._session, self._timeline = session, session.timeline
        self.counts: Counter[str] = Counter()
        self._ended_at = self._threads_read_at = self._timeline.since

    def number(self, group: str, kind: str, size: int) -> tuple[int, int]:
        """The channel and the sequence number of the group's next collective."""
        self.counts[group] += 1
        return self._session.recorder.channel(group, kind, size), self.counts[group]

    def begin(self, wait: Wait | None = None) -> Wait:
        """Start a wait, or go on with a paused one."""
        timeline = self._timeline
        resumed = timeline.switch(COMM)
        wait = wait or Wait()
        wait.start_ns, wait.lead_ns = timeline.since, max(0, timeline.since - self._ended_at - wait.exposed_ns)
        wait.resumed, wait.total_before = resumed, timeline.totals[COMM]
        wait.watched = self._session.last_step_ns >= WATCHED_STEP_NS
        if wait.watched and timeline.since - self._threads_read_at > 2 * SHORT_NS:
            self.threads.advance()
            self._threads_read_at = timeline.since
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
            if wait.watched:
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

    def abandon(self, wait: Wait) -> None:
        """It was no wait after all: the call only launched the collective."""
        self._timeline.phase = wait.resumed

    def record(self, wait: Wait, number: tuple[int, int], payload_bytes: int) -> None:
        row = {"channel": number[0], "seq": number[1], "payload_bytes": payload_bytes, "start_ns": wait.start_ns}
        row |= {"lead_ns": wait.lead_ns, "exposed_ns": wait.exposed_ns, "cpu_ns": wait.cpu_ns}
        row |= {"phase": wait.resumed, "peer": -1, "wire_bytes": -1, "launch_time_ns": wait.start_ns}
        row["runq_ns"] = min(wait.runq_ns, wait.exposed_ns)
        self._timeline.collectives.append(collective_row(row))
        self._ended_at = self._timeline.since
