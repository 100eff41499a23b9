"""Times optimizers. A step of the training ends when an optimizer has stepped."""

from threading import get_ident
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..recording.timeline import BACKWARD, HOST, LOSS, OPTIMIZER
from .guard import RAISED, Guard


class OptimizerProbe:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self._session, self._timeline = guard.session, guard.session.timeline
        self._outermost: object = None  # optimizers can wrap each other
        self._depth = 0
        self._stepped = 0

    def install(self) -> None:
        register_optimizer_step_pre_hook(self.guard.protect(self._stepping))
        register_optimizer_step_post_hook(self.guard.protect(self._has_stepped))
        self.guard.patch(torch.amp.GradScaler, "step", self._scaling, self._scaled)

    def _stepping(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        timeline = self._timeline
        if not self._session.active or timeline.phase == BACKWARD or get_ident() != timeline.thread:
            return
        if timeline.phase <= LOSS:
            self._session.proceed()
            timeline.switch(OPTIMIZER)
            self._outermost, self._depth = optimizer, 0
        self._depth += optimizer is self._outermost  # a subclass's step may call its parent's

    def _has_stepped(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if optimizer is self._outermost:
            self._depth -= 1
            if not self._depth:
                self._outermost = None
                self._stepped += 1
                self._timeline.switch(HOST)
                self._session.ended_by(id(optimizer))

    def _scaling(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (args[1] if len(args) > 1 else kwargs["optimizer"]), self._stepped

    def _scaled(self, token: Any, result: Any) -> None:
        """A GradScaler skips the optimizer when gradients overflow. That iteration is a step all the same."""
        optimizer, stepped_before = token
        if self._stepped == stepped_before and result is not RAISED and self._timeline.phase <= LOSS:
            self._timeline.switch(HOST)
            self._session.ended_by(id(optimizer))
