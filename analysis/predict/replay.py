"""Runs a pipeline: the ranks' loops, their loader workers, and the link between them, on shared cores and disks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .events import Clock, CorePool, Counter, Disk, Thread


class Batch(NamedTuple):
    disk: float  # of the host's disk
    disk_latency: float
    blocked: float
    cpu: float
    opens_epoch: bool


class Transfer(NamedTuple):
    """A collective is over when both are: its time on the wire, and each rank's CPU time for it."""

    wire: float
    cpu: float
    queueing: float = 0  # the longest that it is held up while its threads find no core free
    polling: float = 0  # cores that each rank keeps busy during the time on the wire


class StepDemand(NamedTuple):
    batches: int
    backlog: float  # work that a GPU still has while the host waits for data
    waits: float  # blocked, whatever the rest of the pipeline does
    forward: float
    backward: float
    optimizer: float
    python: float


class StepTraffic(NamedTuple):
    """A step's collectives. They are the same on all ranks."""

    reductions: int = 0
    broadcast: float = 0  # from rank 0, before the forward pass
    blocking: Transfer | None = None  # all others, as one


class Workers(NamedTuple):
    """A rank's loader. All costs but `boot_wait` and `handover` are CPU time."""

    number: int = 0
    prefetch: int = 2
    persistent: bool = False
    fork: float = 0  # in the rank, for each worker
    boot: float = 0  # in each worker
    boot_wait: float = 0  # blocked, as in a `worker_init_fn` that opens a connection
    stop: float = 0  # in each worker
    rewarm: float = 0  # in the rank, whose pages are copied on write after a fork
    send: float = 0  # a batch, in its worker
    receive: float = 0  # a batch, in the rank
    handover: float = 0  # the longest that the rank waits for a finished batch while its worker's fetch holds the GIL


class Rank(NamedTuple):
    cores: int  # into the pipeline's `cores`
    disk: int
    threads: int  # that compute; 0 where a GPU does
    workers: Workers
    steps: list[StepDemand]
    batches: list[Batch]  # those of the steps, and then enough to fill the queue


@dataclass(frozen=True)
class Pipeline:
    ranks: list[Rank]
    cores: list[float]
    disk_credits: list[float]
    traffic: list[StepTraffic]
    buckets: list[tuple[float, Transfer]]  # the fraction of backward after which each is sent


class Replayed(NamedTuple):
    """Rank x step, except `starved`."""

    ends: np.ndarray
    gradient_waits: np.ndarray
    starved: np.ndarray  # each rank's run-queue delay over its CPU time, with its workers


def replay(pipeline: Pipeline) -> Replayed:
    """Simulate every step of the pipeline. All times in this module are in milliseconds."""
    clock = Clock()
    spinning = [rank.cores for rank in pipeline.ranks if not rank.threads]  # a host thread that feeds a GPU never rests
    cores = [CorePool(clock, size, spinning.count(index)) for index, size in enumerate(pipeline.cores)]
    disks = [Disk(clock, credit) for credit in pipeline.disk_credits]
    link = _Link(clock, pipeline, cores)
    loops = [_Loop(clock, rank, cores[rank.cores], disks[rank.disk], link) for rank in pipeline.ranks]
    for loop in loops:
        clock.wake(loop.train(pipeline, loop is loops[0]))
    clock.wake(link.carry())
    clock.run()
    return Replayed(
        np.array([loop.ends for loop in loops]),
        np.array([loop.gradient_waits for loop in loops]),
        np.array([loop.runnable / loop.cpu - 1 if loop.cpu else 0 for loop in loops]),
    )


class _Link:
    """Carries collectives in order, each once all ranks have reached it."""

    def __init__(self, clock: Clock, pipeline: Pipeline, cores: list[CorePool]) -> None:
        self.done, self.broadcasts = Counter(clock), Counter(clock)
        self._clock, self._complete, self._ranks = clock, Counter(clock), len(pipeline.ranks)
        used = [rank.cores for rank in pipeline.ranks]
        self._cores = [(each, used.count(index)) for index, each in enumerate(cores)]
        self._transfers: list[Transfer] = []
        for step in pipeline.traffic:
            self._transfers += [transfer for _, transfer in pipeline.buckets] * step.reductions
            self._transfers += [step.blocking] if step.blocking else []
        self._arrived = [0] * len(self._transfers)

    def arrive(self, index: int) -> None:
        self._arrived[index] += 1
        if self._arrived[index] == self._ranks:
            self._complete.add()

    def carry(self) -> Thread:
        clock, moved, asked = self._clock, Counter(self._clock), 0
        for index, (wire, cpu, queueing, polling) in enumerate(self._transfers):
            yield self._complete.reach(index + 1)
            if queueing:
                yield clock.sleep(0)  # the rank that came last goes on with its work
                latest = clock.now + queueing
                for cores, _ in self._cores:
                    yield cores.wait_for_a_core(max(0.0, latest - clock.now))
            for cores, ranks in self._cores if cpu else ():
                clock.wake(self._move(cores, cpu, ranks, moved))
                asked += 1
            self._poll(polling)
            yield clock.sleep(wire)
            self._poll(-polling)
            yield moved.reach(asked)
            self.done.add()

    def _poll(self, threads: float) -> None:
        for cores, ranks in self._cores if threads else ():
            cores.add_load(threads * ranks)

    @staticmethod
    def _move(cores: CorePool, cpu: float, ranks: int, moved: Counter) -> Thread:
        yield cores.use(cpu, ranks)
        moved.add()


class _Loop:
    def __init__(self, clock: Clock, rank: Rank, cores: CorePool, disk: Disk, link: _Link) -> None:
        self.ends: list[float] = []
        self.gradient_waits: list[float] = []
        self.cpu = self.runnable = 0.0
        self._clock, self._rank, self._cores, self._disk, self._link = clock, rank, cores, disk, link
        self._taken = Counter(clock)
        self._made: list[Counter] = []
        self._epoch_end = 0
        self._epoch_start = self._sent = self._broadcasts = 0
        self._hidden = 0.0

    def train(self, pipeline: Pipeline, root: bool) -> Thread:
        clock, link = self._clock, self._link
        for step, traffic in zip(self._rank.steps, pipeline.traffic, strict=True):
            passes, waited = max(1, step.batches, traffic.reductions), 0.0
            if step.waits:
                yield clock.sleep(step.waits)
            for number in range(passes):
                if number < step.batches:
                    asked = clock.now
                    yield from self._take_batch()
                    self._hidden = min(clock.now - asked, step.backlog / step.batches)
                if traffic.broadcast and not number:
                    self._broadcasts += 1
                    if root:
                        link.broadcasts.add()
                    yield link.broadcasts.reach(self._broadcasts)
                    yield clock.sleep(traffic.broadcast)
                work, done = step.forward / passes, 0.0
                if number >= passes - traffic.reductions:
                    for ready, _ in pipeline.buckets:
                        yield from self._compute(work + (ready - done) * step.backward / passes)
                        work, done = 0, ready
                        self._send()
                yield from self._compute(work + (1 - done) * step.backward / passes)
                if link.done.value < self._sent:
                    began = clock.now
                    yield link.done.reach(self._sent)
                    waited += clock.now - began
            if traffic.blocking:
                self._send()
                yield link.done.reach(self._sent)
            yield from self._compute(step.optimizer)
            yield from self._run(step.python, min(1, self._rank.threads))
            self.ends.append(clock.now)
            self.gradient_waits.append(waited)

    def _send(self) -> None:
        self._link.arrive(self._sent)
        self._sent += 1

    def _compute(self, work: float) -> Thread:
        hidden = min(work, self._hidden)
        self._hidden -= hidden
        return self._run(work - hidden, self._rank.threads)

    def _run(self, work: float, threads: int = 1) -> Thread:
        if work <= 0:
            return
        began = self._clock.now
        yield self._cores.use(work, threads) if threads else self._clock.sleep(work)
        if threads:
            self.cpu += work
            self.runnable += self._clock.now - began

    def _take_batch(self) -> Thread:
        workers, index = self._rank.workers, self._taken.value
        if not workers.number:
            yield from self._make(self._rank.batches[index], 0)
        else:
            if not index or self._rank.batches[index].opens_epoch:
                yield from self._open_epoch(index, workers)
            turn, worker = divmod(index - self._epoch_start, workers.number)
            yield self._made[worker].reach(turn + 1)
            if workers.handover:
                asked = min(workers.prefetch, len(range(index, self._epoch_end, workers.number)))
                yield self._made[worker].reach_within(turn + asked, workers.handover)
            yield from self._run(workers.receive)
        self._taken.add()

    def _make(self, batch: Batch, extra_cpu: float) -> Thread:
        if batch.disk or batch.disk_latency:
            yield self._disk.read(batch.disk, batch.disk_latency)
        if batch.blocked:
            yield self._clock.sleep(batch.blocked)
        yield from self._run(batch.cpu + extra_cpu)

    def _open_epoch(self, first: int, workers: Workers) -> Thread:
        """The queue is empty between epochs, whether or not the workers last."""
        batches, starting = self._rank.batches, not first or not workers.persistent
        end = next((index for index in range(first + 1, len(batches)) if batches[index].opens_epoch), len(batches))
        if starting:
            yield from self._run(workers.stop if first else 0, workers.number)
            yield from self._run(workers.fork * workers.number)
        self._epoch_start, self._epoch_end = first, end
        self._made = [Counter(self._clock) for _ in range(workers.number)]
        for worker, made in enumerate(self._made):
            own = range(first + worker, end, workers.number)
            self._clock.wake(self._work(own, made, workers, starting))
        if starting and first:
            yield self._made[0].reach(1)
            yield from self._run(workers.rewarm)

    def _work(self, own: range, made: Counter, workers: Workers, starting: bool) -> Thread:
        """A worker is asked for a batch when the rank takes the one that it made `prefetch` batches earlier."""
        if starting:
            yield from self._run(workers.boot)
            yield self._clock.sleep(workers.boot_wait)
        for index in own:
            if len(self.ends) == len(self._rank.steps):
                return
            yield self._taken.reach(index + 1 - workers.number * workers.prefetch)
            yield from self._make(self._rank.batches[index], workers.send)
            made.add()
