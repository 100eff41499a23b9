"""Times checkpoint writes and the garbage collector."""

import gc
import io
import os
from threading import get_ident
from typing import Any

import torch

from ..recording import stopping
from ..recording.timeline import CHECKPOINT, GC, LOSS, TRACER
from .guard import Guard


def install_host_probes(guard: Guard) -> None:
    session, timeline = guard.session, guard.session.timeline
    interrupted: list[int] = []

    def writing(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        if timeline.phase > LOSS or get_ident() != timeline.thread:
            return None
        if session.stopping:
            stopping.disarm_deadline()  # half a checkpoint is worse than a late exit
        return timeline.switch(CHECKPOINT)

    def written(resumed: int, result: Any) -> None:
        timeline.switch(resumed)
        if session.stopping:
            stopping.arm_deadline(session.last_step_ns)

    def collecting(stage: str, info: dict[str, int]) -> None:
        if stage == "stop":
            if interrupted:
                timeline.switch(interrupted.pop())
        elif info["generation"] and session.active and timeline.phase != TRACER and get_ident() == timeline.thread:
            interrupted.append(timeline.switch(GC))  # the youngest generation takes microseconds, and is left in place

    def saving(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        """Pickling a tensor also calls `torch.save`, into memory."""
        return None if isinstance(args[1] if len(args) > 1 else kwargs.get("f"), io.BytesIO) else writing(args, kwargs)

    guard.patch(torch, "save", saving, written)
    torch.serialization.save = torch.save
    for name in ("fsync", "fdatasync"):
        if hasattr(os, name):
            guard.patch(os, name, writing, written)
    gc.callbacks.append(guard.protect(collecting))
