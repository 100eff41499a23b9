"""Finds validation passes in hindsight, and takes them out of the training step.

A forward pass without gradients may be a teacher's, inside the step. It is validation only once the script goes on
to fetch from the same source with no backward pass in between, or where the trained model itself ran in eval mode.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from stallscope.schema.facts import Loader

from .timeline import Snapshot, Timeline


@dataclass(eq=False)
class Source:
    """A DataLoader or a function that makes batches. `facts` is its entry in the rank's record."""

    index: int
    facts: Loader = field(default_factory=Loader)
    trains: bool = False
    validates: bool = False
    fresh: bool = True  # no batch yet in this epoch
    taken: int = 0  # batches
    exhausted: bool = False  # its last fetch gave no batch
    # Of the wait that is under way:
    made_by: dict[str, int] | None = None  # a worker's account of the batch, by column
    sampler_ns: int = 0
    sampler_cpu_ns: int = 0

    @property
    def reopened(self) -> bool:
        """Again and again, as by `next(iter(loader))` in a loop."""
        return self.facts.get("epochs", 0) > 2


class Validation:
    def __init__(self, timeline: Timeline) -> None:
        self.when_set_aside: list[Callable[[tuple[int, int]], None]] = []  # given a pass's start and end
        self.sources: list[Source] = []
        self._timeline = timeline
        self._start: Snapshot | None = None  # where a validation pass would have begun
        self._end: Snapshot | None = None  # after the latest forward pass without training
        self._passes = 0  # of the trained model in eval mode
        self._passed_last_step = self._passed_this_step = False
        self._fetched: list[Source] = []
        self._unproven: list[Source] = []
        self._continuing: Source | None = None
        self._awaiting_backward = False

    @property
    def under_way(self) -> bool:
        """Whether the script may be validating: it has run a model without training since its last training pass."""
        return self._end is not None or self._continuing is not None

    def fetching(self, source: Source, *, opening: bool) -> None:
        """Called right after the switch to DATA."""
        self._continuing = None
        if self._end is not None:
            again = source in self._fetched and not opening
            if self._passes or (again and not source.trains) or any(each.validates for each in self._fetched):
                self._set_aside(self._timeline.snapshot() if again else self._end)
                self._continuing = source if again else None
        if self._start is None or (opening and self._end is None):
            self._start, self._fetched = self._timeline.snapshot(), []
        if source not in self._fetched:
            self._fetched.append(source)
        if not source.trains and source not in self._unproven:
            self._unproven.append(source)

    def closed(self, source: Source, *, exhausted: bool) -> None:
        if self._continuing is source:
            self._set_aside(self._timeline.snapshot())
        elif source in self._unproven and (exhausted or not source.reopened):
            # Read with no training, as for statistics or for a look at one batch.
            self._unproven.remove(source)
        if self._end is None:
            self._forget()

    def inferring(self) -> None:
        if self._start is None:
            self._start = self._timeline.snapshot()

    def inferred(self, *, trained_model_in_eval_mode: bool) -> None:
        if not self._awaiting_backward and self._start is not None:
            self._end = self._timeline.snapshot()
            self._passes += trained_model_in_eval_mode

    def training(self) -> None:
        """A forward pass that trains has begun."""
        if self._end is not None:
            # One pass in every step, right before training, is part of the method, as in pseudo-labelling.
            periodic = self._passes == 1 and not self._passed_last_step
            self._passed_this_step |= self._passes > 0
            if self._passes > 1 or periodic or any(source.validates for source in self._fetched):
                self._set_aside(self._end)
        self._forget()
        self._awaiting_backward = True

    def backward(self) -> None:
        for source in self._unproven:
            source.trains = source.facts["trains"] = True
        self._unproven.clear()
        self._forget()
        self._awaiting_backward = False

    def step_ended(self) -> None:
        self._forget()
        self._awaiting_backward = False
        self._passed_last_step, self._passed_this_step = self._passed_this_step, False

    def _set_aside(self, end: Snapshot) -> None:
        if self._start is not None:
            self._timeline.set_aside(self._start, end)
            for action in self.when_set_aside:
                action((self._start.at_ns, end.at_ns))
        for source in self._fetched:
            source.validates = not source.trains
        self._unproven = [source for source in self._unproven if source not in self._fetched]
        self._forget()

    def _forget(self) -> None:
        self._start = self._end = None
        self._passes = 0
        self._fetched = []
