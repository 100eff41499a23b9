"""Gives a step's collectives, and a pipeline's passes, the times that they had on the GPU."""

from bisect import bisect_left, bisect_right
from itertools import accumulate

from stallscope.schema.spool import COLLECTIVE_ROW

from ..recording.recorder import Step
from ..recording.timeline import COMM
from .charge import COMPUTE, ddp_work
from .clock import Segment

_CHANNEL, _START, _LEAD, _EXPOSED, _RUNQ, _LAUNCH, _MODEL = map(
    COLLECTIVE_ROW.index, ("channel", "start_ns", "lead_ns", "exposed_ns", "runq_ns", "launch_time_ns", "model_ns")
)


def device_collectives(step: Step, segments: list[Segment], last_end_ns: int) -> tuple[list[tuple[int, ...]], int]:
    """The step's rows with the GPU's times, and when the last collective ended on the GPU's clock."""
    ordered = sorted(map(list, step.collectives), key=lambda row: row[_START])
    rows = [row for row in ordered if row[_CHANNEL] >= 0]
    starts, begins = [row[_START] for row in rows], [segment.start_ns for segment in segments]
    model = [0, *accumulate(each.device_ns * (each.phase in COMPUTE and not each.aside) for each in segments)]
    waits: list[list[Segment]] = [[] for _ in rows]
    for segment in segments:
        if segment.phase == COMM and not segment.aside and rows:
            waits[min(bisect_left(starts, segment.start_ns), len(rows) - 1)].append(segment)
    for index, (row, own) in enumerate(zip(rows, waits, strict=True)):
        whole = sum([segment.device_ns for segment in own])
        row[_EXPOSED] = whole - sum([sum(ddp_work(segment)) for segment in own])
        row[_RUNQ] = min(row[_RUNQ], row[_EXPOSED], sum([segment.exposed_ns for segment in own]))
        row[_MODEL] = model[bisect_left(begins, row[_START])]
        if own:
            end = own[-1].at_ns + own[-1].device_ns
            row[_START] += own[0].lag_before_ns + whole - row[_EXPOSED]
            row[_LEAD], last_end_ns = max(0, end - last_end_ns - row[_EXPOSED]), end
        elif index and starts[index] == starts[index - 1]:  # it shares the wait of the row before it
            row[_START] = rows[index - 1][_START]
        launching = segments[max(0, bisect_right(begins, row[_LAUNCH]) - 1)]
        row[_LAUNCH] = min(row[_START], row[_LAUNCH] + _lag_within(launching, row[_LAUNCH]))
    for row in ordered:
        if row[_CHANNEL] < 0:  # a pass, which begins and ends with a segment
            inside = segments[bisect_left(begins, row[_START]) : bisect_left(begins, row[_START] + row[_EXPOSED])]
            row[_START] += inside[0].lag_before_ns if inside else 0
            row[_EXPOSED] = sum([segment.device_ns for segment in inside])
    return list(map(tuple, ordered)), last_end_ns


def _lag_within(segment: Segment, host_ns: int) -> int:
    """The GPU's backlog at a moment between two events, taken to change evenly."""
    share = min(1, max(0, host_ns - segment.start_ns) / max(1, segment.end_ns - segment.start_ns))
    return round(segment.lag_before_ns + share * (segment.lag_after_ns - segment.lag_before_ns))
