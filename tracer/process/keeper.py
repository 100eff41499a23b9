"""All that the supervisor writes to `--out`, while its rank runs and after it. Nothing here can end the job."""

import shutil
import signal
import socket
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from stallscope import verbose
from stallscope.redact import Redactor
from stallscope.schema.records import RankRecord
from stallscope.store.files import read_json, write_json
from stallscope.store.layout import RunFolder, TrialFolder
from stallscope.store.spool_records import read_records, was_withdrawn

from ..recording import identity
from .attempts import Claim
from .shielding import attempt, reason, warn

if TYPE_CHECKING:
    from stallscope.host.sampler import NodeSampler

_LOOK_EVERY_S = 1.0
_SEARCHES = 5  # for the node's other ranks, at doubling intervals
_STORING_PATIENCE_S = 300.0


class Ending(NamedTuple):
    code: int  # -N after signal N
    at_ns: int
    signalled: bool


class Keeper:
    def __init__(self, claim: Claim, spool: Path, extra: RankRecord, redactor: Redactor) -> None:
        """`extra` is added to the record of each rank in the spool."""
        self._claim, self._spool, self._extra, self._redactor = claim, spool, extra, redactor
        self._here = claim.place
        self._pids: dict[int, int] = {}
        self._sampler: NodeSampler | None = None
        self._agreed = False
        self._shown: set[str] = set()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="stallscope-keeper", daemon=True)

    def start(self, pid: int) -> None:
        """Begin to follow the rank with this process id."""
        self._pids[self._here.rank] = pid
        if error := attempt(self._start_threads):
            warn(f"the node is not sampled: {reason(error)}.")

    def finish(self, end: Ending) -> None:
        """Store the trace in `--out`, or failing that on this node, and remove the spool."""
        self._ended.set()
        self._show_tracebacks()
        if error := attempt(lambda: self._store_in_out(end), _STORING_PATIENCE_S):
            failure = f"cannot store rank {self._here.rank}'s trace in {self._claim.run.path}: {reason(error)}"
            if error := attempt(lambda: self._store_on_node(end, failure), _STORING_PATIENCE_S):
                warn(f"{failure.rstrip('.')}. It cannot be kept on this node either: {reason(error)}.")
        shutil.rmtree(self._spool, ignore_errors=True)

    def _start_threads(self) -> None:
        self._thread.start()
        if self._here.local_rank == 0:
            from stallscope.host.sampler import NodeSampler

            sampler = NodeSampler(self._pids)
            sampler.start()
            self._sampler = sampler

    def _follow(self) -> None:
        if self._claim.taken:
            record = identity.new_record(self._pids[self._here.rank])
            record.update(self._claim.extra)
            with suppress(OSError):
                write_json(self._claim.trial.rank_record(self._here.rank), self._redactor.record(record))
        looks = 0
        while not self._ended.wait(_LOOK_EVERY_S):
            looks += 1
            self._show_tracebacks()
            if self._claim.taken:
                with suppress(OSError):
                    if self._adopt_agreed_number() or (looks.bit_count() == 1 and looks.bit_length() <= _SEARCHES):
                        self._find_local_ranks()

    def _show_tracebacks(self) -> None:
        for record in read_records(self._spool) if verbose.enabled() else ():
            for text in record.get("tracebacks", []):
                if text not in self._shown:
                    self._shown.add(text)
                    warn(f"rank {record['rank']}: {self._redactor.text(text)}")

    def _adopt_agreed_number(self) -> bool:
        """True the one time that it does."""
        numbers = [] if self._agreed else [each["attempt"] for each in read_records(self._spool) if "attempt" in each]
        if numbers:
            self._claim.move_to(max(numbers))
            self._agreed = True
        return bool(numbers)

    def _find_local_ranks(self) -> None:
        """For the sampler. They usually follow this rank, but a launcher may deal ranks out over the nodes."""
        here, host = self._here, socket.gethostname()
        for rank in range(here.rank + 1, here.world_size) if self._sampler else ():
            if len(self._pids) >= (here.ranks_per_node or 1):
                return
            with suppress(OSError, ValueError, KeyError):
                if (record := read_json(self._claim.trial.rank_record(rank)))["host"] == host:
                    self._pids[rank] = record["pid"]

    def _store_in_out(self, end: Ending) -> None:
        if self._sampler:
            self._sampler.stop()
        if self._thread.is_alive():
            self._thread.join()
        claim = self._claim
        if not claim.taken:
            claim.take()
        self._adopt_agreed_number()
        if not (self._agreed or end.code or end.signalled):
            claim.move_to_newest()
        ranks = self._store(claim.trial, end)
        if self._here.rank not in ranks:  # the script started ranks with other numbers
            claim.withdraw()

    def _store_on_node(self, end: Ending, failure: str) -> None:
        kept = RunFolder(Path(tempfile.mkdtemp(prefix="stallscope-kept-")))
        self._store(self._claim.copy_in(kept), end)
        warn(f"{failure.rstrip('.')}. It is kept in {kept.path} on {socket.gethostname()}: copy that into the run.")

    def _store(self, trial: TrialFolder, end: Ending) -> list[int]:
        """Gives the ranks that it stored."""
        from stallscope.store import spool

        records = spool.collect(self._spool, trial, lambda each: self._complete(each, end), self._redactor.text)
        ranks = [record["rank"] for record in records]
        if not ranks and (end.code or not was_withdrawn(self._spool)):
            record = identity.new_record(self._pids[self._here.rank])
            if not end.code:
                record["notes"] = ["no step was recorded, because the spool could not be written. Check TMPDIR"]
            write_json(trial.rank_record(self._here.rank), self._complete(record, end))
            ranks = [self._here.rank]
        if self._sampler:
            self._sampler.save(trial)
        return ranks

    def _complete(self, record: RankRecord, end: Ending) -> RankRecord:
        """A rank's record, with what only the supervisor knows and without secrets."""
        if record["rank"] == self._here.rank:
            own = "parent_pid" not in record
            if end.code and (record["state"] == "running" or (own and record["state"] == "finished")):
                how = f"was killed by {_signal_name(-end.code)}" if end.code < 0 else f"exited with code {end.code}"
                record["state"] = "failed"
                record["error"] = {"type": "Killed", "message": f"the process {how}", "time_ns": end.at_ns}
            elif record["state"] == "running":
                record["state"] = "finished"
        if end.signalled:
            record["signalled"] = True
        effective = record["effective"] | self._extra.get("effective", {})
        notes = self._claim.extra.get("notes", []) + record["notes"]
        whole = {**record, **self._extra, **self._claim.extra, "effective": effective, "notes": notes}
        return self._redactor.record(whole)


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
