"""What the GPU did in a trace's steps: the `gpu` object of a rank's record."""

import numpy as np

from stallscope.schema.gpu import Copies, GpuRecord, LongestCollective, Tally

from .collectives import kernel_messages
from .device import BEFORE_THE_TRACE, DeviceWork
from .driver import slow_first_launches
from .roles import COMPUTE, COPIES, H2D, Role
from .spans import Spans, enclosing
from .steps import Steps
from .trace import Trace, having, spans_of, whole

_SAME_CALL_NS = 30_000  # without operators in the trace: how soon a blocking copy's own sync follows it


def describe_gpu(trace: Trace, all_work: DeviceWork, steps: Steps) -> GpuRecord:
    if len(steps):
        work, scope = all_work.where(steps.at(all_work.launched) >= 0), steps.spans()
        calls = trace.events[steps.at(trace.events["start"]) >= 0]
    else:
        work, scope = all_work.where(all_work.launched != BEFORE_THE_TRACE), Spans.between(0, trace.events["end"].max())
        calls = trace.events
    syncs, non_blocking, syncs_after_copy = _host_waits(trace, calls, work)
    loads = having(calls, Role.MODULE_LOAD)
    if not len(trace.select(Role.MODULE_LOAD)):
        loads = slow_first_launches(trace, work)
    record = GpuRecord(
        steps=len(steps),
        activity_ns=_activity(trace, work, scope),
        kernels=_tally(work.having(Role.KERNEL).events),
        collectives=_tally(work.having(Role.COLLECTIVE).events),
        copies=_copies(work, non_blocking),
        syncs=syncs,
        syncs_after_copy=syncs_after_copy,
        allocations=_tally(having(calls, Role.ALLOCATION)),
        module_loads=_tally(loads),
    )
    if len(collectives := work.having(Role.COLLECTIVE)):
        record["longest_collective"] = _longest(trace, collectives)
    if (index := whole(all_work.index)) is not None:
        record["index"] = index
        device = next((device for device in trace.header.devices or () if device.get("id") == index), {})
        if "name" in device:
            record["name"] = str(device["name"])
        if memory := whole(device.get("totalGlobalMem")):
            record["memory_bytes"] = memory
    return record


def _tally(events: np.ndarray) -> Tally:
    return Tally(count=len(events), time_ns=int((events["end"] - events["start"]).sum()))


def _activity(trace: Trace, work: DeviceWork, scope: Spans) -> dict[str, int]:
    busy, compute, communication = work.spans(), work.spans(*COMPUTE), work.spans(Role.COLLECTIVE)
    return {
        "span": int(busy.ends[-1] - busy.starts[0]) if busy.total() else 0,
        "busy": busy.total(),
        "idle": (scope - busy).total(),
        "compute": compute.total(),
        "communication": communication.total(),
        "exposed_communication": (communication - compute).total(),
        "exposed_copies": (busy - compute - communication).total(),
        "profiler": (trace.spans(Role.PROFILER) & scope).total(),
    }


def _longest(trace: Trace, collectives: DeviceWork) -> LongestCollective:
    lengths = collectives.events["end"] - collectives.events["start"]
    (message,) = kernel_messages(trace, collectives.where(np.array([lengths.argmax()])))
    return {
        "kind": message.kind,
        "time_ns": int(lengths.max()),
        "elements": message.elements,
        "payload_bytes": message.payload_bytes,
    }


def _copies(work: DeviceWork, non_blocking: np.ndarray) -> dict[str, Copies]:
    computing = work.spans(Role.KERNEL)
    found = {}
    for role in COPIES:
        if len(events := work.having(role).events):
            copies = Copies(**_tally(events), hidden_ns=int(computing.within(events["start"], events["end"]).sum()))
            if (events["detail"] >= 0).all():  # ROCm leaves the size out
                copies["bytes"] = sum(events["detail"].tolist())
            if role in H2D:
                copies["non_blocking"] = int(np.isin(events["correlation"], non_blocking).sum())
            found[role.name.lower()] = copies
    return found


def _host_waits(trace: Trace, calls: np.ndarray, work: DeviceWork) -> tuple[dict[str, Tally], np.ndarray, int]:
    """The syncs by kind, the ids of non-blocking copies to the GPU, and how many of those a sync followed.

    torch makes a blocking copy from an asynchronous one and a stream sync, inside one operator.
    """
    calls = having(calls, Role.LAUNCH, Role.COPY_CALL, Role.SYNC)
    calls = calls[np.argsort(calls["lane"], kind="stable")]
    following = np.roll(calls, -1)

    def named(events: np.ndarray, word: str) -> np.ndarray:
        return np.isin(events["name"], [i for i, name in enumerate(trace.names) if word in name])

    is_copy = calls["role"] == Role.COPY_CALL
    uploads = is_copy & np.isin(calls["correlation"], work.having(*H2D).events["correlation"])
    downloads = is_copy & np.isin(calls["correlation"], work.having(Role.D2H).events["correlation"])
    then_sync = (following["role"] == Role.SYNC) & (following["lane"] == calls["lane"])
    then_sync &= following["start"] >= calls["start"]
    with_own_sync = (uploads | downloads) & then_sync & named(following, "Stream") & _same_op(trace, calls, following)
    blocking = with_own_sync | ((uploads | downloads) & ~named(calls, "Async"))
    explicit = (calls["role"] == Role.SYNC) & ~np.roll(with_own_sync, 1)
    waits = np.where(with_own_sync, following["end"], calls["end"]) - calls["start"]
    kinds = {
        "read_back": downloads & blocking,
        "blocking_copy": uploads & blocking,
        "stream": explicit & named(calls, "Stream"),
        "event": explicit & named(calls, "Event"),
        "device": explicit & ~named(calls, "Stream") & ~named(calls, "Event"),
    }
    syncs = {kind: Tally(count=int(of.sum()), time_ns=int(waits[of].sum())) for kind, of in kinds.items() if of.any()}
    non_blocking = uploads & ~blocking
    return syncs, calls["correlation"][non_blocking], int((non_blocking & then_sync).sum())


def _same_op(trace: Trace, calls: np.ndarray, following: np.ndarray) -> np.ndarray:
    ops = spans_of(trace.select(Role.ATEN))
    first, second = (enclosing(ops.starts, ops.ends, events["start"]) for events in (calls, following))
    return np.where(first >= 0, first == second, following["start"] - calls["end"] < _SAME_CALL_NS)
