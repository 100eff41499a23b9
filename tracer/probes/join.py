"""Uneven inputs under `Join`: keeps the ranks' step numbers in line, and has them stop together.

A rank whose inputs have run out does no steps while it waits for the others. It skips those numbers, so those steps
are not measured: the analysis takes only steps that all ranks have.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist

from ..recording.stopping import StopTraining
from .guard import Guard
from .waits import Waits


class JoinProbe:
    """The attributes of a `Join` are private. It offers no other way to tell its group, or whether it is enabled."""

    def __init__(self, guard: Guard, waits: Waits) -> None:
        self.guard = guard
        self._session, self._waits = guard.session, waits

    def install(self) -> None:
        if not dist.is_available():
            return
        from torch.distributed.algorithms.join import Join

        leave = Join.__exit__

        @functools.wraps(leave)
        def __exit__(join: Any, kind: Any, error: Any, trace: Any) -> Any:
            if not (self._session.active and join._enable) or kind not in (None, StopTraining):
                return leave(join, kind, error, trace)
            leave(join, None, None, None)  # a rank that stops must join too: those that wait for it would hang
            self._realign(join._process_group, join._device)
            return None

        Join.__exit__ = __exit__  # type: ignore[method-assign]

    def _realign(self, group: Any, device: torch.device) -> None:
        session, counts = self._session, self._waits.groups.counts
        name = group.group_name
        most = torch.tensor([session.steps_done, -session.steps_done, counts[name], session.stopping], device=device)
        dist.all_reduce(most, dist.ReduceOp.MAX, group)
        steps, minus_fewest, collectives, stopping = most.tolist()
        counts[name] = collectives + 1
        if steps != -minus_fewest:
            session.recorder.note("the inputs were uneven: steps in which some rank had run out are not measured")
            session.skip_to(steps)
        if stopping and not session.stopping:
            session.stop()
