"""Times the script's own collectives, and DDP's broadcast of buffers.

The process group's methods are patched, not the functions of `torch.distributed`: scripts import those by name,
and torch.compile recognises them by identity.
"""

from functools import partial
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist

from ..recording.timeline import BACKWARD, COMM
from .guard import RAISED, Guard
from .tensors import size_bytes, tensors_in
from .waits import Wait, Waits

# Method -> kind, and which argument holds the whole message. Names differ between torch versions.
_METHODS = {
    "allreduce": ("all_reduce", 1),
    "allreduce_coalesced": ("all_reduce", 1),
    "allgather": ("all_gather", 1),
    "allgather_coalesced": ("all_gather", 1),
    "all_gather_single": ("all_gather", 1),
    "_allgather_base": ("all_gather", 1),
    "reduce_scatter": ("reduce_scatter", 2),
    "reduce_scatter_single": ("reduce_scatter", 2),
    "_reduce_scatter_base": ("reduce_scatter", 2),
    "alltoall": ("all_to_all", 2),
    "alltoall_base": ("all_to_all", 2),
    "all_to_all_single": ("all_to_all", 2),
    "broadcast": ("broadcast", 1),
    "reduce": ("reduce", 1),
    "gather": ("gather", 2),
    "scatter": ("scatter", 1),
    "barrier": ("barrier", 0),
    "monitored_barrier": ("barrier", 0),
    "send": ("send", 1),
    "recv": ("recv", 1),
}
_MOST_PENDING = 1024  # comm hooks launch collectives that Python never waits for


class CollectiveProbe:
    def __init__(self, guard: Guard, waits: Waits) -> None:
        self.guard = guard
        self._waits = waits
        self._session, self._timeline = guard.session, guard.session.timeline
        self._pending: dict[int, tuple[Wait | None, tuple[int, int], int]] = {}  # by id: a reference holds tensors

    def install(self) -> None:
        if not dist.is_available():
            return
        for method, (kind, argument) in _METHODS.items():
            if hasattr(dist.ProcessGroup, method):
                self.guard.patch(dist.ProcessGroup, method, partial(self._launching, kind, argument), self._launched)
        self.guard.patch(dist.Work, "wait", self._waiting, self._launched)
        # Private: DDP broadcasts its buffers through it, in C++.
        self.guard.patch(dist, "_broadcast_coalesced", partial(self._launching, "buffers", 1), self._launched)

    def _in_training_thread(self) -> bool:
        timeline = self._timeline
        if timeline.phase == COMM or self._session.stopping or not self._session.begun:
            return False
        # On a GPU the backward pass runs in autograd's own thread. Private: nothing public says whether this is it.
        in_backward = timeline.phase == BACKWARD and torch._C._current_graph_task_id() != -1
        return in_backward or get_ident() == timeline.thread

    def _launching(self, kind: str, argument: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        group = args[0]
        if not self._in_training_thread() or (size := group.size()) == 1:
            return None
        name = group.group_name
        if kind in ("send", "recv"):
            ends = (group.rank(), args[2]) if kind == "send" else (args[2], group.rank())
            name, size = f"{name}:{ends[0]}>{ends[1]}", 2
        message = args[argument] if 0 < argument < len(args) else ()
        payload = size_bytes(list(message) if kind == "buffers" else tensors_in(message))
        number = self._waits.number(name, kind, size)
        blocking = not getattr(kwargs.get("opts", args[-1]), "asyncOp", True)
        return self._waits.begin(), number, payload, blocking

    def _launched(self, token: Any, work: Any) -> None:
        wait, number, payload, blocking = token
        if work is not RAISED and isinstance(work, dist.Work):
            if blocking:  # the wait follows at once, and the launch is part of it
                self._waits.pause(wait, blocking=False)
            else:
                self._waits.abandon(wait)
            self._pending[id(work)] = (wait if blocking else None, number, payload)
            if len(self._pending) > _MOST_PENDING:
                del self._pending[next(iter(self._pending))]
        else:
            self._waits.pause(wait)
            self._waits.record(wait, number, payload)

    def _waiting(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._in_training_thread() or (launched := self._pending.pop(id(args[0]), None)) is None:
            return None
        return self._waits.begin(launched[0]), *launched[1:], True
