"""Adds each measured step's copies, syncs and driver calls to the rank's `gpu` record."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stallscope.schema.gpu import GpuRecord

from .api import DriverUse
from .clock import Segment, SideCopy


@dataclass(slots=True)
class Call:
    """A copy or a sync that the script made."""

    table: str  # `copies` or `syncs`
    kind: str
    at_ns: int
    counts: dict[str, int]
    timed_by: Segment | SideCopy | None = None


class Tallies:
    def __init__(self, record: GpuRecord) -> None:
        self._record: Any = record
        self.reset()

    def reset(self) -> None:
        self._record.update(steps=0, copies={}, syncs={}, syncs_after_copy=0, host_paced_ns=0, undecided_ns=0)
        self._record.update(allocations={"count": 0}, allocation_retries=0, untimed_allocations=0)

    def add_step(self, **counts: int) -> None:
        """Takes what the step adds to the record's plain totals, by key."""
        self._record["steps"] += 1
        for name, count in counts.items():
            self._record[name] += count

    def add_driver_use(self, used: DriverUse, time_ns: int) -> None:
        self._record["allocation_retries"] += used.retries
        _add(self._record["allocations"], {"count": used.device_calls + used.pinned_calls, "time_ns": time_ns})

    def add_calls(self, calls: Iterable[Call]) -> None:
        for call in calls:
            counts = {"count": 1, **call.counts}
            if (timed := call.timed_by) is not None:
                counts.update(time_ns=timed.device_ns, hidden_ns=0 if isinstance(timed, Segment) else timed.device_ns)
            self._record["syncs_after_copy"] += counts.pop("after_copy", 0)
            _add(self._record[call.table].setdefault(call.kind, {}), counts)

    def add_waits(self, copies: Iterable[SideCopy]) -> None:
        """A copy on another stream counts as hidden until the training stream is seen to wait for it."""
        for copy in copies:
            if copy.awaited_ns and (tally := self._record["copies"].get(copy.kind)):
                tally["hidden_ns"] = max(0, tally.get("hidden_ns", 0) - copy.awaited_ns)


def _add(tally: dict[str, int], counts: dict[str, int]) -> None:
    for name, count in counts.items():
        tally[name] = tally.get(name, 0) + count
