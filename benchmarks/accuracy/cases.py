"""The cases: what is done to a two-rank job, and the answer that follows from it."""

from dataclasses import dataclass

ALL, MOVING = "all", "moving"


@dataclass(frozen=True)
class Case:
    """`disk`, `slow_writes` and `neighbours` say who suffers: ALL, MOVING or a rank's number."""

    name: str
    workload: str
    cause: str
    rank: int | None = None
    habits: tuple[str, ...] = ()  # slow things that the script does
    options: tuple[str, ...] = ()  # the script's flags, in the baseline too
    link_bits_per_s: float | None = None
    disk: str | None = None
    cold: bool = False  # the data is not cached, on a disk that is fast
    slow_writes: bool = False
    neighbours: str | None = None
    quota_cores: float | None = None
    one_core: bool = False
    second_cause: str | None = None  # a smaller fault beside the first, which must be among the findings

    @property
    def healthy(self) -> bool:
        return self.cause == "compute"


LARGE = ("--large", "--steps", "20")
WORKER = ("--workers", "1")
FUNCTION = ("--loading", "function")

CASES = (
    Case("healthy digits", "digits", "compute", options=LARGE),
    Case("healthy resnet", "resnet34", "compute", options=LARGE),
    Case("healthy transformer", "transformer", "compute", options=LARGE),
    Case("healthy, no DataLoader", "transformer", "compute", options=LARGE + FUNCTION),
    Case("link 100 Mbit", "digits", "network", link_bits_per_s=100e6),
    Case("link 80 Mbit, with buffers", "resnet34", "network", link_bits_per_s=80e6),
    Case("link 120 Mbit", "transformer", "network", link_bits_per_s=120e6),
    Case("link 100 Mbit, workers", "digits", "network", options=WORKER, link_bits_per_s=100e6),
    Case("200 small all-reduces", "digits", "network", habits=("chatter=all",)),
    Case("link 60 Mbit, resnet workers", "resnet34", "network", options=WORKER, link_bits_per_s=60e6),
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
    Case("uneven work", "transformer", "straggler", None, ("slow-backward=moving",)),
    Case("logger blocks, rank 0", "digits", "host", 0, ("logger=0",)),
    Case("logger blocks, all", "transformer", "host", None, ("logger=all",)),
    Case("metrics in Python, rank 1", "resnet34", "host", 1, ("metrics=1",)),
    Case("garbage collection, moving", "digits", "host", None, ("collect=moving",)),
    Case("disk on rank 1 + link", "digits", "disk_io", 1, disk="1", link_bits_per_s=250e6, second_cause="network"),
    Case("link + slow rank", "resnet34", "network", None, ("slow-backward=1",), (), 50e6, second_cause="straggler"),
    Case("decoding + logger", "digits", "preprocess", None, ("decode=all", "logger=0"), second_cause="host"),
    Case(
        "link + neighbours",
        "digits",
        "network",
        None,
        link_bits_per_s=50e6,
        neighbours=ALL,
        second_cause="cpu_contention",
    ),
)
