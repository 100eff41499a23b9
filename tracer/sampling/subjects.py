"""Starts the sampler in a rank and in its loader workers, and tells it what they are doing."""

import os
import threading
from collections.abc import Callable
from multiprocessing import util
from pathlib import Path
from time import perf_counter_ns
from types import FrameType

from stallscope.schema.spool import TOTALS
from stallscope.schema.stacks import BEFORE_STEPS, SYNC, TRAINING, UNKNOWN_STEP, WORKER, stacks_path

from ..recording.session import Session
from ..recording.timeline import H2D, TRACER
from .modules import TopLevelModules
from .sampler import NO_MODULE, SHORTEST_INTERVAL_NS, Sampler

# An estimate's error depends on the number of samples, so a long job needs fewer each second than a short trial.
_SAMPLES_PER_DOUBLING = 500
_LONGEST_INTERVAL_NS = 8 * SHORTEST_INTERVAL_NS
_MOST_SAMPLES_PER_STEP = 16
_LONGEST_STARTUP_NS = 3600 * 10**9  # a launcher never makes a step, and nothing takes its samples out of the spool
_PHASES = [None if index == TRACER else name.removesuffix("_ns") for index, name in enumerate(TOTALS)]

_rank: "_Rank | None" = None


class _Rank:
    thread = TRAINING

    def __init__(self, session: Session) -> None:
        self._session, self._timeline = session, session.timeline
        self._modules = TopLevelModules()
        self._sampled_ns = 0  # at the present interval
        path = stacks_path(Path(session.spec.spool), os.getpid())
        self.sampler = Sampler(path, self, lambda error: session.recorder.note_failure("the stack sampler", error))
        session.before_step_is_stored.append(self._thin_out)
        session.before_record_is_saved.append(self.sampler.flush)
        session.validation.when_set_aside.append(self.sampler.log.validation.append)

    def step(self) -> int:
        return self._session.steps_done if self._session.begun else BEFORE_STEPS

    def phase(self) -> str | None:
        timeline = self._timeline
        if not self._session.steps_done and perf_counter_ns() - self._session.created_at > _LONGEST_STARTUP_NS:
            return None
        if timeline.phase != H2D and getattr(timeline.device, "in_call", False):  # the host spins while it waits
            return SYNC
        return None if self._session.stopping else _PHASES[timeline.phase]

    def module(self, frame: FrameType) -> tuple[str, str]:
        return self._modules.find(frame)

    def other_threads(self) -> list[threading.Thread]:
        return threading.enumerate()

    def _thin_out(self) -> None:
        session, interval = self._session, self.sampler.interval_ns
        if session.steps_done > session.warmup:
            self._sampled_ns += session.last_step_ns
            longest = max(_LONGEST_INTERVAL_NS, session.last_step_ns // _MOST_SAMPLES_PER_STEP)
            if self._sampled_ns >= _SAMPLES_PER_DOUBLING * interval and 2 * interval <= longest:
                self._sampled_ns = 0
                self.sampler.set_interval(2 * interval)


class _Worker:
    thread = WORKER

    def __init__(self, fetching: Callable[[], bool]) -> None:
        self._fetching = fetching

    def step(self) -> int:
        return UNKNOWN_STEP

    def phase(self) -> str | None:
        return "data" if self._fetching() else None

    def module(self, frame: FrameType) -> tuple[str, str]:
        return NO_MODULE

    def other_threads(self) -> list[threading.Thread]:
        return []


class WorkerSampling:
    """Made in the rank, and pickled or forked into each of a loader's workers."""

    def __init__(self) -> None:
        self._path = _rank and _rank.sampler.log.path
        self._interval_ns = _rank.sampler.interval_ns if _rank else 0
        self._sampler: Sampler | None = None
        self._sampled_ns = 0

    def start(self, fetching: Callable[[], bool]) -> None:
        """`fetching` says whether the worker is making a batch."""
        if self._path:
            self._sampler = Sampler(self._path, _Worker(fetching), lambda error: None)
            self._sampler.set_interval(self._interval_ns)
            util.Finalize(None, self._sampler.stop, exitpriority=0)  # a worker runs no `atexit` handlers

    def fetched(self, span_ns: int) -> None:
        """Called after each batch, with the time that it took."""
        if (sampler := self._sampler) is not None and sampler.interval_ns < _LONGEST_INTERVAL_NS:
            self._sampled_ns += span_ns
            if self._sampled_ns >= _SAMPLES_PER_DOUBLING * sampler.interval_ns:
                self._sampled_ns = 0
                sampler.set_interval(2 * sampler.interval_ns)


def sample_rank(session: Session) -> None:
    """Sample this process from now on. Call it in the training thread."""
    global _rank
    try:
        _rank = _Rank(session)
    except Exception as error:
        session.recorder.note_failure("the stack sampler", error)
