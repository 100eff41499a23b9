"""The training thread is in exactly one phase at a time. The timeline adds up the time in each, for the open step."""

from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns
from typing import NamedTuple, Protocol

from stallscope.schema.spool import TOTALS

from .counters import ThreadCounters

# The phases, then the other accumulators: indices into `Timeline.totals`.
HOST, LOSS, DATA, TRACER = map(TOTALS.index, ("host_ns", "loss_ns", "data_ns", "tracer_ns"))
FORWARD, BACKWARD, OPTIMIZER = map(TOTALS.index, ("forward_ns", "backward_ns", "optimizer_ns"))
COMM, CHECKPOINT, GC, H2D = map(TOTALS.index, ("comm_ns", "checkpoint_ns", "gc_ns", "h2d_ns"))
RUNQ, READ, BLOCKED, MODEL_BLOCKED = map(TOTALS.index, ("runq_ns", "read_ns", "blocked_ns", "model_blocked_ns"))
READ_BYTES, WRITE_BYTES = map(TOTALS.index, ("read_bytes", "write_bytes"))
SAMPLES, VALIDATION = map(TOTALS.index, ("samples", "validation_ns"))
LAUNCH, CUDA_CONTEXT = map(TOTALS.index, ("launch_ns", "cuda_context_ns"))
CHECKPOINT_BLOCKED, INPUT_ELEMENTS = map(TOTALS.index, ("checkpoint_blocked_ns", "input_elements"))
MODEL = (FORWARD, BACKWARD, OPTIMIZER)

# Reading the kernel's counters costs some microseconds, so a span shorter than this counts as spent on a core.
# A thread that loses its core, or waits for a slow disk, is away for longer.
SHORT_NS = 400_000
# Time blocked inside the model is compute anyway, and a wait for a core that is missed there shows in the next reading.
_SHORT_BY_PHASE = [4 * SHORT_NS if phase in MODEL else SHORT_NS for phase in range(len(TOTALS))]
_LARGE_WRITE_BYTES = 256 * 1024  # more than a logger writes at once


class Stall(NamedTuple):
    """What a wait for data or for a collective was made of, beyond time on a core."""

    runq_ns: int = 0
    storage_ns: int = 0
    blocked_ns: int = 0
    read_bytes: int = 0
    major_faults: int = 0


NO_STALL = Stall()


class Snapshot(NamedTuple):
    at_ns: int
    totals: list[int]
    collectives: int
    batches: int


ToDevice = Callable[[int], int]  # from the time of a switch on the host to when the device reached it


class Device(Protocol):
    """An accelerator's own timeline, which follows the host's."""

    def switched(self, ended: int, begun: int, span_ns: int) -> None: ...
    def set_aside(self, start_ns: int, end_ns: int) -> None: ...
    def add_step(self, number: int, start_ns: int, timeline: "Timeline") -> None: ...
    def clear(self) -> None: ...
    def split(self) -> object: ...
    def note_ddp_work(self, cpu_ns: int) -> None: ...
    def when_finished(self, action: Callable[[ToDevice], None]) -> None: ...


class Timeline:
    def __init__(self) -> None:
        self.thread = get_ident()
        self.counters = ThreadCounters()
        self.device: Device | None = None
        self.phase = HOST
        self.since = self._read_at = perf_counter_ns()
        self.totals = [0] * len(TOTALS)
        self.collectives: list[tuple[int, ...]] = []
        self.batches: list[tuple[int, ...]] = []
        self.stalls: dict[int, Stall] = {}  # by phase; the probe that began the wait takes it
        self.short_waits_ns = 0  # spans too short to read that are known to be blocked

    def follow_this_thread(self) -> None:
        self.thread, self.counters, self._read_at = get_ident(), ThreadCounters(), perf_counter_ns()

    def switch(self, phase: int) -> int:
        """Begin a phase, and return the one that it ends."""
        now = perf_counter_ns()
        ended, span = self.phase, now - self.since
        self.phase, self.since = phase, now
        if span < _SHORT_BY_PHASE[ended] or get_ident() != self.thread:
            self.totals[ended] += span
        else:
            self._split(ended, span, now)
        if self.device is not None:
            self.device.switched(ended, phase, span)
        return ended

    def _split(self, phase: int, span: int, now: int) -> None:
        runq, blocked, read, written, faults = self.counters.advance(now - self._read_at - self.short_waits_ns)
        self._read_at, self.short_waits_ns = now, 0
        runq = min(runq, span)
        blocked = min(blocked, span - runq)
        storage = blocked if read or faults else 0
        totals = self.totals
        if phase in (DATA, COMM):
            totals[phase] += span
            stall = Stall(runq, storage, blocked - storage, read, faults)
            earlier = self.stalls.get(phase)  # the garbage collector can interrupt a wait
            self.stalls[phase] = Stall(*map(sum, zip(earlier, stall, strict=True))) if earlier else stall
            return
        totals[RUNQ] += runq
        span -= runq
        if phase == CHECKPOINT or (phase <= LOSS and written >= _LARGE_WRITE_BYTES):
            totals[phase] += span - blocked
            totals[CHECKPOINT] += blocked
            totals[CHECKPOINT_BLOCKED] += blocked
            totals[WRITE_BYTES] += written
        elif storage:
            totals[READ] += storage
            totals[READ_BYTES] += read
            totals[phase] += span - storage
        elif phase <= LOSS:
            totals[BLOCKED] += blocked
            totals[phase] += span - blocked
        else:
            totals[phase] += span
            if phase in MODEL:
                totals[MODEL_BLOCKED] += blocked

    def snapshot(self) -> Snapshot:
        """The state as of the last switch."""
        return Snapshot(self.since, self.totals.copy(), len(self.collectives), len(self.batches))

    def set_aside(self, start: Snapshot, end: Snapshot) -> None:
        """Take what lies between two snapshots of the open step out of it, as validation."""
        for index, (before, after) in enumerate(zip(start.totals, end.totals, strict=True)):
            self.totals[index] -= after - before
        self.totals[VALIDATION] += end.at_ns - start.at_ns
        del self.collectives[start.collectives : end.collectives]
        del self.batches[start.batches : end.batches]
        if self.device is not None:
            self.device.set_aside(start.at_ns, end.at_ns)

    def clear(self) -> None:
        self.totals = [0] * len(TOTALS)
        self.collectives, self.batches = [], []
        if self.device is not None:
            self.device.clear()
