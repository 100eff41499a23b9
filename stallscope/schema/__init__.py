"""The names that the parts share: causes, the tables' columns and the JSON records of a run folder."""

FORMAT = 1

CAUSES = (
    "compute",
    "disk_io",
    "preprocess",
    "loader_overhead",
    "input_other",
    "cpu_contention",
    "h2d",
    "network",
    "straggler",
    "cuda_context",
    "host",
    "unexplained",
)

Value = str | int | float | bool | None
Settings = dict[str, Value]
