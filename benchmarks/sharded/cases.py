"""The jobs, what is done to each, and the answer that follows from it."""

import math
from dataclasses import dataclass

WAIT_MS_PER_RANK = 80  # more ranks on the same cores make gloo slower, and a healthy job needs a longer step
FAULT_SHARE = 1.2  # of the model's waiting. A late rank also eases the contention for cores, which a small fault feels


@dataclass(frozen=True)
class Job:
    """Its ranks are dealt out in blocks over two hosts. `slow_mbit` is a link that adds about half to its step."""

    name: str
    style: str
    mesh: str
    slow_mbit: float
    options: tuple[str, ...] = ()

    @property
    def ranks(self) -> int:
        return math.prod(int(each.split("=")[1]) for each in self.mesh.split(","))

    @property
    def wait_ms(self) -> float:
        return WAIT_MS_PER_RANK * self.ranks


@dataclass(frozen=True)
class Case:
    """`rank` is the one to be named. For a heavy stage that is any of `stage_ranks`."""

    job: Job
    fault: str
    cause: str
    rank: int | None = None
    words: tuple[str, ...] = ()
    link: bool = False
    stage: int | None = None
    stage_ranks: tuple[int, ...] = ()
    finding: str | None = None

    @property
    def name(self) -> str:
        return f"{self.job.name}: {self.fault}"


def healthy(job: Job) -> Case:
    return Case(job, "healthy", "compute")


def habit(job: Job, name: str, rank: int | None) -> Case:
    cause = {"slow-device": "straggler", "decode": "preprocess", "remote": "input_other", "logger": "host"}[name]
    who = "all" if rank is None else rank
    finding = "slow_rank" if cause == "straggler" else None
    return Case(job, f"{name} on {who}", cause, rank, (f"{name}={who}={FAULT_SHARE * job.wait_ms}",), finding=finding)


def link(job: Job, finding: str = "slow_link") -> Case:
    return Case(job, "slow link", "network", link=True, finding=finding)


def uneven(job: Job) -> Case:
    return Case(job, "uneven lengths", "straggler", words=("--uneven",), finding="uneven_work")


def heavy(job: Job, split: str, stage: int, *ranks: int) -> Case:
    """The same blocks, split badly."""
    facts = {"stage": stage, "stage_ranks": ranks, "finding": "unbalanced_stages"}
    return Case(job, f"heavy stage {stage}", "straggler", words=("--split", split), **facts)


def few_microbatches(job: Job, count: int, runs: int) -> Case:
    """The same micro-batches, in several short runs of the schedule."""
    words = ("--microbatches", str(count), "--runs", str(runs))
    return Case(job, "few micro-batches", "pipeline_bubble", words=words, finding="few_microbatches")


FSDP2 = Job("fsdp2", "fsdp2", "dp=2", 60)
FSDP = Job("fsdp", "fsdp", "dp=2", 60)
ZERO = Job("zero", "zero", "dp=2", 50)
BY_HAND = Job("hand-written zero", "by-hand", "dp=2", 50)
TENSOR = Job("tensor", "fsdp2", "tp=2", 60)
HSDP = Job("hsdp 2x2", "fsdp2", "replicate=2,shard=2", 20)
TWO_D = Job("fsdp2 x tensor 2x2", "fsdp2", "dp=2,tp=2", 40)
ONE_F_ONE_B = Job("1f1b", "1F1B", "pp=2", 30, ("--split", "2,2"))
GPIPE = Job("gpipe", "GPipe", "pp=2", 20, ("--split", "2,2"))
INTERLEAVED = Job("interleaved", "Interleaved1F1B", "pp=2", 30, ("--split", "1,1,1,1"))
PIPELINED_FSDP = Job("1f1b x fsdp2 2x2", "1F1B", "pp=2,dp=2", 35, ("--split", "2,2"))

FAULTS = (
    habit(FSDP2, "slow-device", 1),
    habit(FSDP2, "decode", 0),
    habit(FSDP2, "logger", None),
    link(FSDP2, "exposed_all_gathers"),
    uneven(FSDP2),
    habit(FSDP, "slow-device", 0),
    habit(FSDP, "remote", 1),
    link(FSDP, "exposed_all_gathers"),
    habit(ZERO, "slow-device", 1),
    link(ZERO),
    habit(BY_HAND, "slow-device", 0),
    link(BY_HAND),
    habit(TENSOR, "slow-device", 1),
    habit(TENSOR, "logger", 0),
    link(TENSOR, "tensor_parallel_across_nodes"),
    habit(HSDP, "slow-device", 3),
    habit(HSDP, "remote", 2),
    link(HSDP),
    uneven(HSDP),
    habit(TWO_D, "slow-device", 2),
    habit(TWO_D, "logger", 1),
    habit(TWO_D, "remote", 3),
    link(TWO_D, "exposed_all_gathers"),
    few_microbatches(ONE_F_ONE_B, 2, 4),
    heavy(ONE_F_ONE_B, "1,3", 1, 1),
    habit(ONE_F_ONE_B, "slow-device", 0),
    habit(ONE_F_ONE_B, "decode", 0),
    link(ONE_F_ONE_B),
    uneven(ONE_F_ONE_B),
    few_microbatches(GPIPE, 1, 8),
    heavy(GPIPE, "3,1", 0, 0),
    link(GPIPE),
    habit(INTERLEAVED, "slow-device", 1),
    link(INTERLEAVED),
    heavy(PIPELINED_FSDP, "1,3", 1, 2, 3),
    habit(PIPELINED_FSDP, "slow-device", 1),
    link(PIPELINED_FSDP),
    uneven(PIPELINED_FSDP),
)
JOBS = tuple(dict.fromkeys(case.job for case in FAULTS))
CASES = tuple(case for job in JOBS for case in (healthy(job), *(each for each in FAULTS if each.job == job)))
