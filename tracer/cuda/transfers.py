"""Counts the script's copies to the GPU and its waits for the GPU, and times the copies there."""

from functools import partial
from threading import get_ident
from time import perf_counter_ns
from typing import Any

import torch

from ..probes.guard import RAISED, Guard
from ..probes.methods import replace_method
from ..recording.timeline import H2D
from .api import Cuda
from .clock import SideCopy
from .device_timeline import Call, DeviceTimeline

_READ_BACKS = ("item", "tolist", "cpu", "__bool__", "__float__", "__int__")
_RIGHT_AFTER_NS = 200_000
_IDLE_SYNC_NS = 100_000  # more than a sync takes on an idle GPU
_FEW_ELEMENTS = 1024  # reading more back takes time of its own


class TransferProbe:
    """It sees what Python asks for. Copies and syncs inside operators, as in `nonzero`, need --profile."""

    def __init__(self, guard: Guard, cuda: Cuda, device: DeviceTimeline) -> None:
        self._guard, self._cuda, self._device = guard, cuda, device
        self._timeline = guard.session.timeline
        self._forced = guard.session.spec.settings.get("memory.non_blocking")  # applied inside these wrappers
        self._last_async_copy = (0, 0)  # when it returned, and how many segments the step had then

    def install(self) -> None:
        for name, before in (("to", self._to), ("cuda", self._to_cuda), ("copy_", self._copy)):
            replace_method(name, partial(self._guard.around, before=before, after=self._done))
        for name in _READ_BACKS:
            replace_method(name, partial(self._guard.around, before=self._reading, after=self._done))
        for kind, (owner, name) in self._cuda.sync_calls.items():
            self._guard.patch(owner, name, partial(self._syncing, kind), self._done)

    def _to(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target = args[1] if len(args) > 1 else kwargs.get("device")
        if target is None or isinstance(target, torch.dtype):
            return None
        non_blocking = kwargs.get("non_blocking", next((each for each in args[2:] if type(each) is bool), False))
        place = target.device if isinstance(target, torch.Tensor) else target
        kind = self._cuda.device_type if type(place) is int else str(place).partition(":")[0]
        return self._moving(args[0], kind, self._effective(args[0], non_blocking))

    def _to_cuda(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        return self._moving(args[0], self._cuda.device_type, self._effective(args[0], non_blocking))

    def _effective(self, source: torch.Tensor, non_blocking: Any) -> Any:
        overridden = self._forced is not None and type(source) is torch.Tensor and not self._cuda.holds(source)
        return self._forced if overridden else non_blocking

    def _copy(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) < 2 or type(args[1]) is not torch.Tensor:
            return None
        return self._moving(args[1], args[0].device.type, args[2] if len(args) > 2 else kwargs.get("non_blocking"))

    def _moving(self, source: torch.Tensor, target: str, non_blocking: Any) -> Any:
        if self._cuda.holds(source):
            return self._syncing("read_back", (source,), {}) if target == "cpu" and not non_blocking else None
        if target != self._cuda.device_type or not source.is_cpu or source.layout != torch.strided or source.is_nested:
            return None
        device = self._device
        if self._timeline.device is not device or self._timeline.phase == H2D or self._cuda.capturing():
            return None
        kind = "h2d_pinned" if self._cuda.is_pinned(source) else "h2d_pageable"
        call = Call(
            "copies", kind, perf_counter_ns(), {"bytes": source.nbytes, "non_blocking": int(bool(non_blocking))}
        )
        if get_ident() != self._timeline.thread:  # an event from a thread of the script's might disturb a capture
            return call, None, None
        if (stream := self._cuda.stream(device.index)) == device.clock.stream:
            return call, self._timeline.switch(H2D), None
        return call, None, (stream, device.clock.record(stream))

    def _reading(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._syncing("read_back", args, kwargs) if self._cuda.holds(args[0]) else None

    def _syncing(self, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._timeline.device is not self._device or get_ident() != self._timeline.thread:
            return None
        now, (copied_at, segments) = perf_counter_ns(), self._last_async_copy
        after_copy = now - copied_at < _RIGHT_AFTER_NS and segments == len(self._device.segments)
        self._last_async_copy = (0, 0)
        if kind == "read_back":
            awaits_work = args[0].numel() <= _FEW_ELEMENTS
        else:
            awaits_work = kind == "device" or (kind == "stream" and args[0] == self._device.clock.stream)
        return Call("syncs", kind, now, {"after_copy": int(after_copy)}, awaits_work=awaits_work), None, None

    def _done(self, token: Any, result: Any) -> None:
        call, resumed, side = token
        device, now = self._device, perf_counter_ns()
        if resumed is not None:
            self._timeline.switch(resumed)
            call.timed_by = device.segments[-1] if device.segments else None
        elif side is not None:
            call.timed_by = SideCopy(side[1], device.clock.record(side[0]))
        if result is RAISED:
            return
        device.calls.append(call)
        if call.table == "syncs":
            call.counts["time_ns"] = now - call.at_ns
            if call.awaits_work and now - call.at_ns > _IDLE_SYNC_NS:
                device.clock.syncs.append((call.at_ns, now))
        elif get_ident() == self._timeline.thread:
            if call.counts["non_blocking"]:
                self._last_async_copy = (perf_counter_ns(), len(device.segments))
            else:
                device.calls.append(Call("syncs", "blocking_copy", call.at_ns, {"time_ns": now - call.at_ns}))
