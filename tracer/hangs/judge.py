"""One supervisor's part in declaring a hang: to give evidence, and if its rank is the lowest, to weigh everyone's."""

from collections.abc import Callable
from dataclasses import dataclass

from stallscope.hangs.deadline import PATIENT_S
from stallscope.hangs.diagnosis import announcement, diagnose, hang_if_overdue, has_timed_out
from stallscope.hangs.monitor import Monitor
from stallscope.schema.hangs import Hang, Snapshot
from stallscope.store.hangs import HangFiles, read_hang, write_hang, write_snapshots
from stallscope.store.layout import TrialFolder

from .roll import Roll

_LISTEN_EVERY_S = 1.9  # for a roll call
_UPDATE_EVERY_S = 10.0
_UNWINDING_S = 30.0  # from the error of a collective to the end of the process
_GOING_ON_S = 3.0  # a rank also moves when its collective raises, and then ends


@dataclass
class _Declared:
    number: int
    hang: Hang
    began: float  # these are on the monitor's clock
    declared_at: float
    written_at: float = -_UPDATE_EVERY_S
    resumed_at: float | None = None


class Judge:
    def __init__(self, monitor: Monitor, trial: Callable[[], TrialFolder], say: Callable[[str], None]) -> None:
        self._monitor, self._trial, self._say = monitor, trial, say
        self._roll = Roll(HangFiles(trial()))
        self._called, self._listened_at = False, 0.0
        self._open: Hang | None = None  # whoever declared it
        self._declared: _Declared | None = None
        self._unjudged: tuple[dict[int, Snapshot], float] = {}, 0.0  # the last that were no hang, and when

    def look(self) -> None:
        monitor, now = self._monitor, self._monitor.now
        if self._roll.files.trial != (trial := self._trial()):
            self._roll.withdraw()
            self._roll = Roll(HangFiles(trial))
        roll, self._open = self._roll, None
        if self._declared:
            self._follow(self._declared)
        suspicious = any(each.suspicious for each in monitor.ranks.values())
        if not suspicious:
            roll.end_call()
        if now - self._listened_at >= _LISTEN_EVERY_S and len(monitor.ranks) < monitor.world_size:
            self._called, self._listened_at = roll.files.roll_is_called(), now
        if not (suspicious or self._called):
            roll.withdraw()
            return
        snapshots = monitor.snapshots(in_full=True)
        for snapshot in snapshots.values() if len(snapshots) < monitor.world_size else ():
            roll.publish(snapshot, now)
        self._open = self.open_hang()
        if self._open:
            for each in monitor.ranks.values():
                each.in_hang = each.stalled
        elif suspicious and not self._declared and roll.leads(min(snapshots), monitor.world_size, now):
            everyone = roll.gather(snapshots, monitor.world_size, now)
            if everyone and (hang := hang_if_overdue(everyone, monitor.world_size)):
                self._declare(hang, everyone, announcement(hang))
            else:
                self._unjudged = roll.last_read() | snapshots, now

    def _declare(self, hang: Hang, snapshots: dict[int, Snapshot], text: str) -> None:
        self._say(text)
        now, files = self._monitor.now, self._roll.files
        self._declared = _Declared(len(files.records()), hang, now - (hang.duration_s or 0), now)
        self._unjudged = {}, now
        self._write(self._declared, now, recovered=False)
        write_snapshots(files.trial, self._declared.number, snapshots.values())

    def open_hang(self) -> Hang | None:
        last = next(map(read_hang, reversed(self._roll.files.records())), None)
        return last if last and not last.recovered else None

    def must_end(self) -> bool:
        """A silent rank may only be cut off from `--out`, as by the checkpoint that it writes there."""
        hang = self._open or (self._declared and self._declared.hang)
        if not hang or not any(each.stalled for each in self._monitor.ranks.values()):
            return False
        return hang.kind != "silent" or (hang.duration_s or 0) >= PATIENT_S

    def close(self, ended_well: bool) -> None:
        """A collective that times out ends the job, even if the rank that it waited for was only slow."""
        (snapshots, seen_at), monitor = self._unjudged, self._monitor
        own = [snapshots[rank] for rank in monitor.ranks.keys() & snapshots.keys()]
        if not ended_well and monitor.now - seen_at < _UNWINDING_S and any(map(has_timed_out, own)):
            hang = diagnose(snapshots, monitor.world_size)
            hang.summary = f"A collective timed out after {own[0].collectives.timeout_s or 0:.0f} s. {hang.summary}"
            hang.next_step += " To wait longer, give `init_process_group` a larger `timeout`."
            self._declare(hang, snapshots, hang.summary)
        elif declared := self._declared:
            end = self._monitor.now if declared.resumed_at is None or not ended_well else declared.resumed_at
            self._write(declared, end, recovered=ended_well)
        self._roll.withdraw()

    def _follow(self, declared: _Declared) -> None:
        now, ranks = self._monitor.now, self._monitor.ranks.values()
        moved = [each.progressed_at for each in ranks if each.progressed_at > declared.declared_at - 1]
        if declared.resumed_at is None and moved:
            declared.resumed_at = min(moved)
        going_on = declared.resumed_at is not None and now - declared.resumed_at >= _GOING_ON_S
        if going_on and not any(each.ended for each in ranks):
            self._write(declared, declared.resumed_at or now, recovered=True)
        elif now - declared.written_at >= _UPDATE_EVERY_S:
            self._write(declared, now, recovered=False)

    def _write(self, declared: _Declared, end: float, recovered: bool) -> None:
        declared.hang.duration_s, declared.hang.recovered = round(end - declared.began, 3), recovered
        write_hang(self._roll.files.trial, declared.number, declared.hang)
        declared.written_at = self._monitor.now
        if recovered:
            self._declared = None
            self._say(f"the job went on after {declared.hang.duration_s:.0f} s.")
