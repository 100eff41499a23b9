"""What a trace lacks, or holds in a form that is not understood, and whether a verdict can stand without it."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

import numpy as np

from .device import DeviceWork, lost_kernels, unseen_work
from .roles import DEVICE, OPS, Role
from .spans import NOTHING, Spans
from .steps import Steps
from .trace import Trace

_NOTED_SHARE = 0.02
_BLINDING_SHARE = 0.1  # of the steps' time, or of a kind of event: enough to hide the cause of a slowdown
_ACCELERATOR_CALLS = re.compile(r".*_(runtime|driver)$|hpu_op$")
_ACCELERATOR_WORK = re.compile(r"mtia_ccp_events$")
_NEEDED = {
    "DataLoader": (Role.LOADER,),
    "operator": OPS,
    "collective": (Role.COLLECTIVE, Role.HOST_COLLECTIVE),
    "GPU": DEVICE,
}


@dataclass
class Coverage:
    """`unsupported` has the reasons why there can be no verdict, and `notes` the lesser gaps."""

    unseen: Spans = NOTHING  # where the GPU may have been busy with work that the trace lacks
    knows_the_device: bool = True
    sees_collectives: bool = True
    notes: list[str] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)


def coverage_of(trace: Trace, work: DeviceWork, steps: Steps, driver: dict[str, Spans]) -> Coverage:
    """`driver` is the time in the CUDA driver, by part, which explains an idle GPU."""
    coverage = Coverage()
    _check_categories(trace, work, steps, coverage)
    if not len(work) and len(trace.select(Role.LAUNCH, Role.NCCL_CALL)):
        coverage.unsupported.append(
            "the job ran on a GPU and the trace has only the host's events: profile with ProfilerActivity.CUDA"
        )
    _check_collectives(trace, work, coverage)
    if len(work):
        _check_lost_work(trace, work, steps, reduce(or_, driver.values()), coverage)
    _check_times(trace, coverage)
    return coverage


def _check_categories(trace: Trace, work: DeviceWork, steps: Steps, coverage: Coverage) -> None:
    """The profiler gives each device a process of its own, whatever the categories of its events."""
    on_host = {trace.lanes[lane][0] for lane in np.unique(trace.select(*OPS, Role.STEP, Role.LAUNCH)["lane"])}
    counts: Counter[str] = Counter()
    device_ns = 0.0
    for (category, pid), (count, time_ns) in trace.unknown.items():
        counts[category] += count
        device_ns += time_ns if pid not in on_host or _ACCELERATOR_WORK.match(category) else 0
    if not counts:
        return
    names = ", ".join(repr(category[:40]) for category, _ in counts.most_common(3))
    events = f"{counts.total():,} events of kinds that stallscope does not read ({names})"
    launches_elsewhere = device_ns > 0 or any(map(_ACCELERATOR_CALLS.match, counts))
    if device_ns > _NOTED_SHARE * steps.spans().total() if len(work) else launches_elsewhere:
        coverage.knows_the_device = False
        coverage.unsupported.append(f"the job ran on an accelerator other than CUDA or ROCm: the trace has {events}")
    else:
        coverage.notes.append(f"The trace has {events}. They are left out.")


def _check_collectives(trace: Trace, work: DeviceWork, coverage: Coverage) -> None:
    ranks = (trace.header.distributed or {}).get("world_size")
    if ranks == 1 or len(work.having(Role.COLLECTIVE)):  # a group of one launches no kernel
        return
    if len(trace.select(Role.NCCL_CALL)):
        why = "the trace has NCCL calls without their kernels, so communication looks like an idle GPU"
    elif (ranks or len(trace.select(Role.COMM_CALL))) and not len(trace.select(Role.HOST_COLLECTIVE)):
        why = "the job has several ranks and the trace no collective that stallscope knows, so any is taken for compute"
    else:
        return
    coverage.sees_collectives = False
    coverage.unsupported.append(why)


def _check_lost_work(trace: Trace, work: DeviceWork, steps: Steps, in_driver: Spans, coverage: Coverage) -> None:
    """When CUPTI's buffers fill up, launches are lost with their kernels, and only the operators go on."""
    numbers = np.arange(len(steps))
    empty = ~np.isin(numbers, steps.at(work.launched))
    lost = empty & np.isin(numbers, steps.at(trace.select(Role.BACKWARD)["start"]))
    possible = lost_kernels(trace, work) | Spans.of(steps.starts[lost], steps.ends[lost])
    coverage.unseen = unseen_work(trace, work) | (possible - work.spans())
    idle = coverage.unseen - trace.spans(Role.PROFILER) - in_driver
    share = (idle & steps.spans()).total() / max(steps.spans().total(), 1)
    why = (
        f"the trace has lost events, or another process was using the GPU: for {share:.0%} of the steps' time "
        "the GPU shows no work although work had been launched"
    )
    if share >= _BLINDING_SHARE:
        coverage.unsupported.append(f"{why}. Profile fewer steps, on a GPU of the job's own")
    elif share > _NOTED_SHARE:
        coverage.notes.append(f"{why[0].upper()}{why[1:]}. That time is left unexplained.")
    if (empty & ~lost).any():
        coverage.notes.append("A marked step launched no work on the GPU. It is kept, and lowers the mean step.")


def _check_times(trace: Trace, coverage: Coverage) -> None:
    if trace.open_steps:
        coverage.notes.append(
            f"{trace.open_steps:,} of the step markers have no duration. "
            "Such a step lasts until the next one begins, or the trace ends."
        )
    if trace.untimed:
        coverage.notes.append(f"{trace.untimed.total():,} of the events have no time or duration, and are left out.")
    for kind, roles in _NEEDED.items():
        untimed = sum(trace.untimed[role] for role in roles)
        if untimed and untimed >= _BLINDING_SHARE * (total := untimed + len(trace.select(*roles))):
            coverage.unsupported.append(f"{untimed:,} of the trace's {total:,} {kind} events have no time or duration")
