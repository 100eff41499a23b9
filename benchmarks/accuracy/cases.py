"""The cases: what is done to a job, and the answer that follows from it."""

from dataclasses import dataclass, replace

ALL, MOVING = "all", "moving"
LARGE_FAULT = 2.0
SMALL_FAULTS = (0.05, 0.1, 0.2)
_SECOND_FAULT = 0.4  # of the first


@dataclass(frozen=True)
class Case:
    """`disk`, `slow_writes` and `neighbours` say who suffers: ALL, MOVING or a rank's number."""

    name: str
    workload: str
    cause: str
    rank: int | None = None
    habits: tuple[str, ...] = ()  # slow things that the script does
    options: tuple[str, ...] = ()  # the script's flags, in the baseline too
    link: bool = False
    disk: str | None = None
    cold: bool = False  # the data is not cached, on a disk that is fast
    slow_writes: bool = False
    neighbours: str | None = None
    quota_cores: float | None = None
    one_core: bool = False
    second_cause: str | None = None  # a smaller fault beside the first, which must be among the findings
    ranks: int = 2
    size: float = LARGE_FAULT  # what the fault adds, as a share of the healthy step

    @property
    def healthy(self) -> bool:
        return self.cause == "compute"

    @property
    def small(self) -> bool:
        return self.size < LARGE_FAULT

    @property
    def uneven_lengths(self) -> bool:
        return "lengths=all" in self.habits

    def size_of(self, cause: str) -> float:
        return self.size * (_SECOND_FAULT if cause == self.second_cause else 1)

    def without_fault(self, *options: str) -> "Case":
        return Case(self.name, self.workload, "compute", options=(*self.options, *options), ranks=self.ranks)


CAUSE_OF_HABIT = {
    "chatter": "network",
    "checkpoint": "disk_io",
    "decode": "preprocess",
    "restart": "loader_overhead",
    "remote": "input_other",
    "threads": "cpu_contention",
    **dict.fromkeys(("slow-backward", "slow-device", "lengths"), "straggler"),
    **dict.fromkeys(("logger", "metrics", "collect"), "host"),
}
LARGE = ("--large",)
WORKER = ("--workers", "1")
FUNCTION = ("--loading", "function")

_LARGE_CASES = (
    Case("healthy digits", "digits", "compute", options=LARGE),
    Case("healthy resnet", "resnet34", "compute", options=LARGE),
    Case("healthy transformer", "transformer", "compute", options=LARGE),
    Case("healthy, no DataLoader", "transformer", "compute", options=LARGE + FUNCTION),
    Case("link", "digits", "network", link=True),
    Case("link, with buffers", "resnet34", "network", link=True),
    Case("link, transformer", "transformer", "network", link=True),
    Case("link, workers", "digits", "network", options=WORKER, link=True),
    Case("200 small all-reduces", "digits", "network", habits=("chatter=all",)),
    Case("link, resnet workers", "resnet34", "network", options=WORKER, link=True),
    Case("disk, all", "digits", "disk_io", disk=ALL),
    Case("disk, all, workers", "resnet34", "disk_io", options=WORKER, disk=ALL),
    Case("disk, rank 1", "resnet34", "disk_io", 1, disk="1"),
    Case("disk, rank 0, workers", "digits", "disk_io", 0, options=WORKER, disk="0"),
    Case("disk, moving", "digits", "disk_io", disk=MOVING),
    Case("mmap, all", "transformer", "disk_io", disk=ALL),
    Case("mmap, rank 1, no DataLoader", "transformer", "disk_io", 1, options=FUNCTION, disk="1"),
    Case("checkpoints, rank 0", "resnet34", "disk_io", 0, ("checkpoint=0",), slow_writes=True),
    Case("checkpoints, all", "transformer", "disk_io", None, ("checkpoint=all",), slow_writes=True),
    Case("decoding, all", "resnet34", "preprocess", None, ("decode=all",)),
    Case("decoding, rank 1", "digits", "preprocess", 1, ("decode=1",)),
    Case("decoding, rank 0, workers", "digits", "preprocess", 0, ("decode=0",), WORKER),
    Case("decoding, moving", "transformer", "preprocess", None, ("decode=moving",)),
    Case("decoding, all, no DataLoader", "transformer", "preprocess", None, ("decode=all",), FUNCTION),
    Case("worker start, all", "digits", "loader_overhead", None, ("restart=all",), WORKER),
    Case("worker start, rank 1", "transformer", "loader_overhead", 1, ("restart=1",), WORKER),
    Case("remote store, all, workers", "digits", "input_other", None, ("remote=all",), WORKER),
    Case("remote store, rank 0", "resnet34", "input_other", 0, ("remote=0",)),
    Case("remote store, moving", "transformer", "input_other", None, ("remote=moving",)),
    Case("remote store, cold cache", "resnet34", "input_other", None, ("remote=all",), cold=True),
    Case("neighbours, all", "digits", "cpu_contention", neighbours=ALL),
    Case("neighbours, rank 1", "resnet34", "cpu_contention", 1, neighbours="1"),
    Case("neighbours, moving", "transformer", "cpu_contention", neighbours=MOVING),
    Case("quota of half a core", "digits", "cpu_contention", quota_cores=0.5),
    Case("all on one core", "resnet34", "cpu_contention", one_core=True),
    Case("a thread per core", "transformer", "cpu_contention", None, ("threads=all",)),
    Case("slow backward, rank 1", "digits", "straggler", 1, ("slow-backward=1",)),
    Case("slow device, rank 0", "resnet34", "straggler", 0, ("slow-device=0",)),
    Case("slow backward, moving", "transformer", "straggler", None, ("slow-backward=moving",)),
    Case("uneven lengths", "transformer", "straggler", None, ("lengths=all",), LARGE),
    Case("logger blocks, rank 0", "digits", "host", 0, ("logger=0",)),
    Case("logger blocks, all", "transformer", "host", None, ("logger=all",)),
    Case("metrics in Python, rank 1", "resnet34", "host", 1, ("metrics=1",)),
    Case("garbage collection, moving", "digits", "host", None, ("collect=moving",)),
    Case("disk on rank 1 + link", "digits", "disk_io", 1, disk="1", link=True, second_cause="network"),
    Case("link + slow rank", "resnet34", "network", None, ("slow-backward=1",), link=True, second_cause="straggler"),
    Case("decoding + logger", "digits", "preprocess", None, ("decode=all", "logger=0"), second_cause="host"),
    Case("link + neighbours", "digits", "network", link=True, neighbours=ALL, second_cause="cpu_contention"),
)

# Each is run at every size in SMALL_FAULTS. Four ranks train the model that waits, so that they fit on two cores.
_SMALL_CASES = (
    Case("link", "digits", "network", options=LARGE, link=True),
    Case("checkpoints, rank 0", "transformer", "disk_io", 0, ("checkpoint=0",), LARGE, slow_writes=True),
    Case("decoding, all", "resnet34", "preprocess", None, ("decode=all",), LARGE),
    Case("decoding, rank 1", "digits", "preprocess", 1, ("decode=1",), LARGE),
    Case("worker start, all", "waiting", "loader_overhead", None, ("restart=all",), WORKER),
    Case("remote store, rank 0", "transformer", "input_other", 0, ("remote=0",), LARGE),
    Case("neighbours, rank 1", "digits", "cpu_contention", 1, options=LARGE, neighbours="1"),
    Case("slow backward, rank 1", "digits", "straggler", 1, ("slow-backward=1",), LARGE),
    Case("slow device, rank 0", "transformer", "straggler", 0, ("slow-device=0",), LARGE),
    Case("logger blocks, rank 0", "resnet34", "host", 0, ("logger=0",), LARGE),
    Case("metrics in Python, all", "transformer", "host", None, ("metrics=all",), LARGE),
    Case("garbage collection, moving", "digits", "host", None, ("collect=moving",), LARGE),
    Case("4 ranks, link", "waiting", "network", link=True, ranks=4),
    Case("4 ranks, disk, rank 2", "waiting", "disk_io", 2, disk="2", ranks=4),
    Case("4 ranks, decoding, rank 3", "waiting", "preprocess", 3, ("decode=3",), ranks=4),
    Case("4 ranks, remote store, all", "waiting", "input_other", None, ("remote=all",), ranks=4),
    Case("4 ranks, slow device, rank 2", "waiting", "straggler", 2, ("slow-device=2",), ranks=4),
    Case("4 ranks, slow device, moving", "waiting", "straggler", None, ("slow-device=moving",), ranks=4),
    Case("4 ranks, uneven lengths", "waiting", "straggler", None, ("lengths=all",), ranks=4),
    Case("4 ranks, metrics in Python, rank 1", "waiting", "host", 1, ("metrics=1",), ranks=4),
)

CASES = _LARGE_CASES + tuple(
    replace(case, name=f"{case.name}, at {size:.0%}", size=size) for case in _SMALL_CASES for size in SMALL_FAULTS
)
