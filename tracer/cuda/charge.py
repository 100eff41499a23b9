"""Turns a step as the host saw it into the step as the GPU saw it."""

from bisect import bisect_left

from stallscope.schema.spool import COLLECTIVE_ROW

from ..recording.recorder import Step
from ..recording.timeline import (
    BACKWARD,
    BLOCKED,
    CHECKPOINT,
    COMM,
    FORWARD,
    H2D,
    LOSS,
    OPTIMIZER,
    READ,
    READ_BYTES,
    RUNQ,
    SAMPLES,
    VALIDATION,
    WRITE_BYTES,
)
from .clock import Segment

STALLS = (RUNQ, READ, BLOCKED, CHECKPOINT)  # what the host's counters take out of a phase
COMPUTE = (FORWARD, LOSS, BACKWARD, OPTIMIZER)
LOADING = (*COMPUTE, READ)  # where the first step's loading of kernels falls: they may have to come from disk
_START, _LEAD, _EXPOSED, _RUNQ = map(COLLECTIVE_ROW.index, ("start_ns", "lead_ns", "exposed_ns", "runq_ns"))
_CAUGHT_UP_NS = 100_000


def device_totals(host_totals: list[int], segments: list[Segment]) -> list[int]:
    """A stall of the host costs only what the GPU's backlog did not cover."""
    totals = [0] * len(host_totals)
    for count in (READ_BYTES, WRITE_BYTES, SAMPLES):
        totals[count] = host_totals[count]
    for segment in segments:
        if segment.aside or segment.phase in (COMM, H2D):
            totals[VALIDATION if segment.aside else segment.phase] += segment.device_ns
            continue
        exposed = own = segment.exposed_ns
        for column, stall in zip(STALLS, segment.stalls, strict=True):
            share = min(own, stall * exposed // max(1, segment.host_ns))
            totals[column] += share
            own -= share
        totals[segment.phase] += own
        # The rest is work on the GPU, wherever the host launched it.
        totals[segment.phase if segment.phase in COMPUTE else LOSS] += segment.device_ns - exposed
    return totals


def host_paced_ns(segments: list[Segment]) -> int:
    """Compute that the GPU finished as soon as the host had launched it. Events cannot see the gaps inside it."""
    paced = (each for each in segments if each.phase in COMPUTE and each.lag_after_ns < _CAUGHT_UP_NS)
    return sum(each.exposed_ns for each in paced if not each.aside)


def device_collectives(step: Step, segments: list[Segment], last_end_ns: int) -> tuple[list[tuple[int, ...]], int]:
    """The step's collectives with the GPU's times, and when the last of them ended on the GPU's clock."""
    rows = sorted(map(list, step.collectives), key=lambda row: row[_START])
    starts = [row[_START] for row in rows]
    waits: list[list[Segment]] = [[] for _ in rows]
    for segment in segments:
        if segment.phase == COMM and not segment.aside and rows:
            waits[min(bisect_left(starts, segment.start_ns), len(rows) - 1)].append(segment)
    for row, own in zip(rows, waits, strict=True):
        row[_EXPOSED] = sum(segment.device_ns for segment in own)
        row[_RUNQ] = min(row[_RUNQ], sum(segment.exposed_ns for segment in own))
        if own:
            end = own[-1].at_ns + own[-1].device_ns
            row[_START] += own[0].lag_before_ns
            row[_LEAD], last_end_ns = max(0, end - last_end_ns - row[_EXPOSED]), end
    return list(map(tuple, rows)), last_end_ns
