"""Naming a trial's first cause of failure from how its ranks ended."""

import re
import signal
from dataclasses import dataclass

from stallscope.hangs.diagnosis import failure_of
from stallscope.schema.hangs import Hang
from stallscope.schema.records import PEER_GONE, Failure

# These say nothing about the config, so `--resume` runs the trial again.
INFRASTRUCTURE = frozenset(
    ("node_lost", "killed", "disk_full", "interrupted", "launch", "write_denied", "files_changed")
)

_GAVE_UP_WAITING = re.compile(r"Timed out waiting \d+ms|Watchdog caught collective operation timeout")
_CUDA_OOM = re.compile(
    r"CUDA out of memory|CUDA error: out of memory|torch\.(cuda\.)?OutOfMemoryError|STATUS_ALLOC_FAILED"
)
_SHM_FULL = re.compile(
    r"(insufficient|out of|unable to allocate) shared memory|(</torch_\w+>|/dev/shm|/psm_).*No space left"
    r"|No space left.*(/dev/shm|/psm_)|Error while creating shared memory segment"
)
_HOST_OOM = re.compile(
    r"MemoryError|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|\[Errno 12\]"
)
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing")
_WORKER_KILLED = re.compile(r"killed by signal: Killed|DataLoader worker \(pid\(s\) .*\) exited unexpectedly")

_ADVICE = {
    "cuda_oom": "ran out of GPU memory. Use a smaller batch",
    "shm_full": "filled /dev/shm. Use fewer workers or less prefetching, or enlarge it (docker run --shm-size)",
    "host_oom": "ran out of host memory. Use fewer workers or ranks on the node, or a smaller batch",
    "disk_full": "found a disk full. Free some space, then use --resume",
}


@dataclass(frozen=True)
class RankEnd:
    rank: int
    host: str
    code: int | None  # None for a rank that was still running when its trial was stopped
    time_ns: int  # of its error, or else of its exit
    steps: int
    error: str | None
    log_tail: str
    oom_kills: int  # by the node's kernel, during the trial
    shm_full: bool

    @property
    def failed(self) -> bool:
        return bool(self.code) or (self.code is None and self.error is not None)


def only_lost_a_peer(error: str | None, log_tail: str) -> bool:
    """Such a rank failed because another one did."""
    return bool(PEER_GONE.search(error or log_tail[-1000:]))


def failure(kind: str, message: str, host: str | None = None, log_tail: str = "") -> Failure:
    return Failure(kind=kind, rank=None, host=host, message=message, log_tail=log_tail)


def first_failure(ends: list[RankEnd]) -> Failure | None:
    """Hosts' clocks may disagree, so time only decides between ranks that each had a fault of their own."""
    failed = sorted((end for end in ends if end.failed), key=lambda end: end.time_ns)
    if not failed:
        return None
    if own := [end for end in failed if not only_lost_a_peer(end.error, end.log_tail)]:
        return _explain(own[0])
    if left := [end for end in ends if end.code == 0]:
        early = min(left, key=lambda end: end.time_ns)
        return _blame(early, "crash", f"ended after {early.steps} steps, while rank {failed[0].rank} still needed it")
    return _explain(failed[0])


def hang(ends: list[RankEnd], found: Hang) -> Failure:
    for end in ends:
        if _SHM_FULL.search(end.log_tail):  # a worker that cannot hand over its batch says so, and lives on
            return _blame(end, "shm_full", _ADVICE["shm_full"])
    told = next((end for end in ends if end.rank in found.ranks), ends[0])
    return failure_of(found, told.host, told.log_tail)


def _blame(end: RankEnd, kind: str, what: str) -> Failure:
    message = f"rank {end.rank} on {end.host} {what}"
    return Failure(kind=kind, rank=end.rank, host=end.host, message=message, log_tail=end.log_tail)


def _explain(end: RankEnd) -> Failure:
    if kind := _exhausted(end):
        return _blame(end, kind, _ADVICE[kind] + (f". {end.error}" if end.error else ""))
    if _GAVE_UP_WAITING.search(end.error or end.log_tail):
        message = f"a collective timed out: rank {end.rank} on {end.host} gave up waiting for its peers"
        return failure("hang", message, log_tail=end.log_tail)
    if end.code is not None and end.code < 0 and not end.error:
        name = signal.strsignal(-end.code)
        from_outside = -end.code in (signal.SIGKILL, signal.SIGTERM)
        return _blame(end, "killed" if from_outside else "crash", f"was ended by signal {-end.code} ({name})")
    return _blame(end, "crash", f"failed: {end.error}" if end.error else f"exited with code {end.code}")


def _exhausted(end: RankEnd) -> str | None:
    """What ran out. The error counts, not the log, where a script may have reported a shortage that it got over."""
    said = end.error or ""
    if _CUDA_OOM.search(said):
        return "cuda_oom"
    worker_died = bool(_WORKER_KILLED.search(said))
    if _SHM_FULL.search(end.log_tail if worker_died else said) or (end.shm_full and end.code == -signal.SIGBUS):
        return "shm_full"
    if _HOST_OOM.search(said) or (end.oom_kills and (end.code == -signal.SIGKILL or worker_died)):
        return "host_oom"
    if _DISK_FULL.search(end.log_tail if "unexpected pos" in said else said):  # torch.save raises twice
        return "disk_full"
    return None
