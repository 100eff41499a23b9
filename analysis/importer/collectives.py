"""A trace's collectives, each with the time that its step waited for it."""

from dataclasses import dataclass

import numpy as np

from .device import DeviceWork
from .roles import Role
from .spans import Spans, Times, enclosing
from .steps import Steps
from .trace import Message, Trace


@dataclass(frozen=True)
class Collectives:
    """In the order of their launch."""

    messages: list[Message]
    step: np.ndarray  # an index into the trace's steps
    start_ns: Times
    lead_ns: list[int | None]
    exposed_ns: Times
    duration_ns: Times


def kernel_messages(trace: Trace, kernels: DeviceWork) -> list[Message]:
    """What is known of each kernel's collective. Older traces, and ROCm's, say it only on the host."""
    sources = []
    for role in (Role.COMM_RECORD, Role.NCCL_CALL):
        calls = trace.select(role)
        sources.append(np.append(calls["detail"], -1)[enclosing(calls["start"], calls["end"], kernels.launched)])
    known = [*trace.messages, Message()]
    keys = list(zip(*(source.tolist() for source in (*sources, kernels.events["detail"])), strict=True))
    merged = {key: _merge([known[index] for index in key]) for key in set(keys)}
    return [merged[key] for key in keys]


def _merge(messages: list[Message]) -> Message:
    fields = (next((value for value in values if value is not None), None) for values in zip(*messages, strict=True))
    return Message._make(fields)


def find_collectives(trace: Trace, work: DeviceWork, steps: Steps, exposed: Spans) -> Collectives:
    kernels, on_host = work.having(Role.COLLECTIVE), trace.select(Role.HOST_COLLECTIVE)
    events = np.append(kernels.events, on_host)
    launched = np.append(kernels.launched, on_host["start"])
    messages = kernel_messages(trace, kernels) + [trace.messages[index] for index in on_host["detail"]]

    # Where collectives overlap, a moment belongs to the one that began first.
    by_start = np.argsort(events["start"], kind="stable")
    reach = np.maximum.accumulate(events["end"][by_start])
    previous_end, own_end = np.empty_like(reach), np.empty_like(reach)
    previous_end[by_start], own_end[by_start] = np.append(-1, reach)[:-1], reach
    own_start = np.maximum(events["start"], previous_end)

    step = steps.at(launched)
    rows = np.argsort(launched, kind="stable")
    rows = rows[step[rows] >= 0]
    step, previous_end, own_end = step[rows], previous_end[rows], own_end[rows]
    starts = np.clip(own_start[rows], steps.starts[step], steps.ends[step])
    exposed_ns = exposed.within(starts, np.clip(own_end, starts, steps.ends[step]))
    leads = np.maximum(own_end - previous_end - exposed_ns, 0).tolist()
    return Collectives(
        [messages[row] for row in rows],
        step,
        trace.origin_ns + np.maximum(own_end - exposed_ns, 0),
        [lead if known else None for lead, known in zip(leads, previous_end >= 0, strict=True)],
        exposed_ns,
        (events["end"] - events["start"])[rows],
    )
