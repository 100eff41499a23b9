"""What it costs to keep a job traced for long: the node sampler, the supervisors, and the run folder."""

from typing import NamedTuple


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    most: float | None = None  # the target, if it has one
