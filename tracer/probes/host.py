"""Times the garbage collector."""

import gc
from threading import get_ident

from ..recording.timeline import GC, TRACER
from .guard import Guard


def install_host_probes(guard: Guard) -> None:
    session, timeline = guard.session, guard.session.timeline
    interrupted: list[int] = []

    def collecting(stage: str, info: dict[str, int]) -> None:
        if stage == "stop":
            if interrupted:
                timeline.switch(interrupted.pop())
        elif info["generation"] and session.active and timeline.phase != TRACER and get_ident() == timeline.thread:
            interrupted.append(timeline.switch(GC))  # the youngest generation takes microseconds, and is left in place

    gc.callbacks.append(guard.protect(collecting))
