"""Charge each moment of a trace to one part of the step."""

from functools import reduce
from operator import or_

import numpy as np

from .coverage import Coverage
from .device import DeviceWork
from .roles import COMPUTE, H2D, OPS, Role
from .spans import Spans
from .trace import Trace, having, spans_of

_DISPATCH_NS = 250_000  # a shorter gap between two operators is Python calling the next
_PROFILER = "profiler"  # its own cost is no part of the job, and stays unexplained
_UNSEEN = "unseen"  # so does work that the trace lacks


def step_parts(trace: Trace, work: DeviceWork, driver: dict[str, Spans], coverage: Coverage) -> dict[str, Spans]:
    """Columns of the `steps` table, as sets that do not overlap. What was not measured is left out."""
    if not coverage.knows_the_device:  # the host's events do not say what the steps waited for
        return {}
    claims = _device_claims(trace, work, driver, coverage.unseen) if len(work) else _host_claims(trace, driver)
    free = Spans.between(0, int(trace.events["end"].max()))
    parts: dict[str, Spans] = {}
    for name, spans in claims:
        taken = spans & free
        parts[name] = parts[name] | taken if name in parts else taken
        free -= taken
    parts["host_ns"] = parts["host_ns"] | free if "host_ns" in parts else free
    del parts[_PROFILER]
    parts.pop(_UNSEEN, None)
    for name, role in (("data_ns", Role.LOADER), ("gc_ns", Role.GC), ("checkpoint_ns", Role.CHECKPOINT)):
        if not len(trace.select(role)):
            del parts[name]
    if not coverage.sees_collectives:
        del parts["comm_ns"]
        if len(work) and len(trace.select(Role.NCCL_CALL, Role.COMM_CALL)):
            del parts["host_ns"]  # a GPU that looks idle may be in a collective
    return parts


def _device_claims(trace: Trace, work: DeviceWork, driver: dict[str, Spans], unseen: Spans) -> list[tuple[str, Spans]]:
    """In order of precedence: what the GPU did, then what the host did while the GPU had nothing to do."""
    compute = work.having(*COMPUTE)
    return [
        ("optimizer_ns", compute.where(trace.spans(Role.OPTIMIZER).contains(compute.launched)).spans()),
        ("backward_ns", compute.where(trace.spans(Role.BACKWARD).contains(compute.launched)).spans()),
        ("forward_ns", compute.spans()),
        ("comm_ns", work.spans(Role.COLLECTIVE)),
        ("h2d_ns", work.spans(*H2D)),
        ("checkpoint_ns", trace.spans(Role.CHECKPOINT)),
        ("host_ns", work.spans(Role.D2H)),
        (_PROFILER, trace.spans(Role.PROFILER)),
        ("cuda_context_ns", _on_training_threads(trace, reduce(or_, driver.values()))),
        (_UNSEEN, unseen),
        ("gc_ns", trace.spans(Role.GC)),
        ("data_ns", _loading(trace)),
        ("comm_ns", _waiting_for_host_collectives(trace)),
    ]


def _host_claims(trace: Trace, driver: dict[str, Spans]) -> list[tuple[str, Spans]]:
    ops = _training(trace, trace.select(*OPS, Role.COMM_CALL, Role.NCCL_CALL))
    backward = having(ops, Role.BACKWARD)
    in_driver = reduce(or_, driver.values())
    return [
        (_PROFILER, trace.spans(Role.PROFILER)),
        *([("cuda_context_ns", in_driver)] if in_driver.total() else []),
        ("gc_ns", trace.spans(Role.GC)),
        ("checkpoint_ns", trace.spans(Role.CHECKPOINT)),
        ("data_ns", _loading(trace)),
        ("comm_ns", _waiting_for_host_collectives(trace)),
        ("optimizer_ns", trace.spans(Role.OPTIMIZER)),
        ("backward_ns", Spans.of(backward["start"], backward["end"], _DISPATCH_NS)),
        ("forward_ns", Spans.of(ops["start"], ops["end"], _DISPATCH_NS)),
    ]


def _training_lanes(trace: Trace) -> np.ndarray:
    return np.unique(trace.select(Role.STEP, Role.OPTIMIZER, Role.BACKWARD)["lane"])


def _training(trace: Trace, events: np.ndarray) -> np.ndarray:
    """Those of the events that hold up the loop. A prefetching or pinning thread does not."""
    lanes = _training_lanes(trace)
    return events[np.isin(events["lane"], lanes)] if len(lanes) else events


def _loading(trace: Trace) -> Spans:
    return spans_of(_training(trace, trace.select(Role.LOADER)))


def _on_training_threads(trace: Trace, in_driver: Spans) -> Spans:
    """Leave out the pinning thread's allocations, where the calls can be told apart by thread."""
    allocations = trace.select(Role.ALLOCATION)
    own = _training(trace, allocations)
    if not len(_training(trace, trace.select(Role.LAUNCH))):
        return in_driver  # some versions number the threads of CUDA calls in another way
    return in_driver - (spans_of(allocations) - spans_of(own))


def _waiting_for_host_collectives(trace: Trace) -> Spans:
    """gloo works in its own threads. The loop waits for it where it runs no operator meanwhile."""
    running = trace.spans(Role.HOST_COLLECTIVE)
    if not running.total():
        return running
    ops = _training(trace, trace.select(*OPS))
    calls = trace.select(Role.COMM_CALL, Role.HOST_COLLECTIVE)
    if len(handed_over := having(calls, Role.COMM_CALL)):
        calls = handed_over
    wraps_a_call = np.searchsorted(calls["start"], ops["end"]) > np.searchsorted(calls["start"], ops["start"])
    working = ops[(ops["role"] == Role.ATEN) | ~wraps_a_call]
    return running - Spans.of(working["start"], working["end"], _DISPATCH_NS)
