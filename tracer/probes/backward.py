"""Times the backward pass."""

from threading import get_ident
from typing import Any, Protocol

import torch
from torch.utils.hooks import RemovableHandle

from ..recording.timeline import BACKWARD, HOST, LOSS, SAMPLES
from .forward import ForwardProbe
from .guard import Guard

_UNRECOGNISED_AFTER = 1024  # backward passes: more than anyone accumulates


class Reducer(Protocol):
    """A parallel style that waits for its gradients inside autograd, where no call shows it."""

    def backward_begins(self, roots: Any) -> RemovableHandle | None:
        """Called for a nested pass too. The hook that it returns is removed after that pass."""

    def backward_ends(self, began_ns: int) -> None: ...


class BackwardProbe:
    def __init__(self, guard: Guard, forward: ForwardProbe) -> None:
        self.guard = guard
        self.reducer: Reducer | None = None
        self._forward = forward
        self._session, self._timeline = guard.session, guard.session.timeline
        self._depth = 0  # reentrant checkpointing calls backward within backward, and DDP may wait in either
        self._passes = 0

    def install(self) -> None:
        self.guard.patch(torch.autograd, "backward", self._entering, self._left)
        self.guard.patch(torch.autograd, "grad", self._entering_grad, self._left_grad)

    def _entering(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session, resumed = self._session, None
        if not self._depth:
            if get_ident() != self._timeline.thread:
                return None
            self._passes += 1
            if not session.steps_done and self._passes > _UNRECOGNISED_AFTER and session.spec.steps:
                session.stop()
            session.proceed()
            if self._timeline.phase == HOST:  # no module was called, so this was the forward pass
                self._timeline.phase = LOSS
            resumed = self._timeline.switch(BACKWARD)
            session.validation.backward()
        self._depth += 1
        hook = self.reducer and self.reducer.backward_begins(args[0] if args else kwargs["tensors"])
        return resumed, hook, self._timeline.since

    def _left(self, token: Any, result: Any) -> None:
        resumed, hook, began = token
        self._depth -= 1
        if hook is not None:
            hook.remove()
        if resumed is None:
            return
        timeline = self._timeline
        if self.reducer is not None:
            self.reducer.backward_ends(began)
        timeline.switch(LOSS if resumed == HOST else resumed)
        if not self._forward.batches_counted_samples():
            timeline.totals[SAMPLES] += self._forward.input_rows
        self._forward.input_rows = 0

    def _entering_grad(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._timeline.phase > LOSS or get_ident() != self._timeline.thread:
            return None
        self._session.proceed()
        self._session.validation.backward()
        return self._timeline.switch(BACKWARD)

    def _left_grad(self, resumed: int, result: Any) -> None:
        self._timeline.switch(LOSS)
