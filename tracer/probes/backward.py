"""Times the backward pass, and the wait for DDP's gradient traffic at its end.

DDP reduces gradients in C++, and waits for them in an autograd callback. A hook on the root tensor queues a callback
ahead of DDP's, and that one queues another behind it: between the two lies the exposed time. The model's one comm hook
stays free for the script.
"""

from threading import get_ident
from time import thread_time_ns
from typing import Any

import torch
from torch.autograd import Variable

from ..recording.timeline import BACKWARD, COMM, HOST, LOSS, SAMPLES
from .forward import ForwardProbe
from .guard import Guard
from .readiness import ReadinessProbe
from .waits import Wait, Waits

_UNRECOGNISED_AFTER = 1024  # backward passes: more than anyone accumulates


class BackwardProbe:
    def __init__(self, guard: Guard, forward: ForwardProbe, waits: Waits) -> None:
        self.guard = guard
        self._forward, self._waits = forward, waits
        self._session, self._timeline = guard.session, guard.session.timeline
        self._depth = 0  # reentrant checkpointing calls backward within backward, and DDP may wait in either
        self._wait: Wait | None = None
        self._passes = self._cpu_before_wait_ns = 0
        self._readiness = ReadinessProbe(guard, forward)
        self._before_wait = guard.protect(self._begin_wait)
        self._after_wait = guard.protect(self._end_wait)

    def install(self) -> None:
        self._queue = Variable._execution_engine.queue_callback  # private, and what DDP's own Python code uses
        self.guard.patch(torch.autograd, "backward", self._entering, self._left)
        self.guard.patch(torch.autograd, "grad", self._entering_grad, self._left_grad)
        self._readiness.install()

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
        hook = None
        if self._forward.syncing:
            roots = args[0] if args else kwargs["tensors"]
            root = roots if isinstance(roots, torch.Tensor) else next(iter(roots))
            if isinstance(root, torch.Tensor) and root.grad_fn is not None:
                hook = root.grad_fn.register_prehook(self._queue_ahead_of_ddp)
        return resumed, hook, self._timeline.since

    def _queue_ahead_of_ddp(self, gradients: Any) -> None:
        self._queue(self._before_wait)

    def _begin_wait(self) -> None:
        self._queue(self._after_wait)
        self._wait = self._waits.begin(self._wait)
        if self._timeline.device is not None:
            self._cpu_before_wait_ns = thread_time_ns()

    def _end_wait(self) -> None:
        if self._wait is not None:
            device = self._timeline.device
            cpu_ns = 0 if device is None else max(0, thread_time_ns() - self._cpu_before_wait_ns)
            self._waits.pause(self._wait, blocking=False, copying_is_compute=True)
            if device is not None:
                device.note_ddp_work(cpu_ns)

    def _left(self, token: Any, result: Any) -> None:
        resumed, hook, began = token
        self._depth -= 1
        if hook is not None:
            hook.remove()
        if resumed is None:
            return
        timeline = self._timeline
        if self._wait is not None and timeline.phase == COMM:  # the wait raised
            self._end_wait()
        timeline.switch(LOSS if resumed == HOST else resumed)
        if self._wait is not None:
            self._readiness.end_pass(began, self._wait.start_ns)
            self._record_gradients(self._wait)
            self._wait = None
        if not timeline.batches:
            timeline.totals[SAMPLES] += self._forward.input_rows
        self._forward.input_rows = 0

    def _record_gradients(self, wait: Wait) -> None:
        syncing = self._forward.syncing
        payload = 0
        for replica in syncing:
            payload += replica.facts.get("sent_bytes", replica.facts["gradient_bytes"]) if replica.unsent else 0
            replica.unsent = False
        group, size = syncing[0].group, syncing[0].facts["group_size"]
        self._waits.record(wait, self._waits.number(group, "gradients", size), payload)

    def _entering_grad(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._timeline.phase > LOSS or get_ident() != self._timeline.thread:
            return None
        self._session.proceed()
        self._session.validation.backward()
        return self._timeline.switch(BACKWARD)

    def _left_grad(self, resumed: int, result: Any) -> None:
        self._timeline.switch(LOSS)
