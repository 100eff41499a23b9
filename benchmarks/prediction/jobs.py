"""The jobs, and the changes that are predicted for each. Links and disks are slowed from outside, by the kernel."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks import loader_job
from benchmarks.faults import SlowDisk, drop_cache
from benchmarks.hosts import Network
from benchmarks.launch import run_job
from stallscope.host.pagecache import prepare
from stallscope.orchestrator.sweep.plan import workload_script
from stallscope.schema import Settings
from stallscope.units import parse_bandwidth
from stallscope.workloads import resnet34, storage

LINK, WORKERS, HALF = "network.bandwidth", "loader.num_workers", {"network.compression": "fp16"}
SHAPES = str(Path(__file__).with_name("shapes.py"))
DIGITS = (loader_job.__file__,)
PHOTOS = storage.cache_folder("flowers-1360-256px")
RESNET = (workload_script("resnet34"), "--width", "8", "--image-size", "32", "--data", str(PHOTOS))
TRANSFORMER = (workload_script("transformer"), "--batch-size", "2")


@dataclass(frozen=True)
class Job:
    name: str
    command: tuple[str, ...]
    changes: tuple[Settings, ...]
    ranks: int = 2
    link: str | None = None  # given, each rank is a host of its own
    disk_bytes_per_s: float | None = None  # given, the data is cold and all ranks share this disk
    steps: int = 12  # 5 of them are warm-up. Jobs with deep prefetch queues or very short steps take more


JOBS = (
    Job(
        "shape: dense head, fast link",
        (SHAPES, "dense_head"),
        ({LINK: "1Gbit"}, {LINK: "500Mbit"}, {LINK: "250Mbit"}, {LINK: "400Mbit", **HALF}),
        link="unlimited",
    ),
    Job(
        "shape: embedding, 700 Mbit",
        (SHAPES, "embedding"),
        ({LINK: "350Mbit"}, {LINK: "2Gbit"}, HALF, {"nodes": 3}),
        link="700Mbit",
    ),
    Job(
        "shape: even blocks, 1 Gbit",
        (SHAPES, "even_blocks", "--bucket-mb", "1"),
        ({LINK: "500Mbit"}, {LINK: "unlimited"}, {"network.bucket_size": "25MiB"}, HALF),
        link="1Gbit",
    ),
    Job("digits, fast link", DIGITS, ({LINK: "1Gbit"}, {LINK: "300Mbit"}, {"nodes": 4}), link="unlimited", steps=20),
    Job(
        "transformer, 500 Mbit",
        TRANSFORMER,
        ({LINK: "1Gbit"}, {LINK: "unlimited"}, HALF, {"nodes": 3}),
        link="500Mbit",
    ),
    Job("resnet, 300 Mbit", RESNET, ({LINK: "150Mbit"}, {LINK: "2Gbit"}, HALF, {WORKERS: 1}), link="300Mbit"),
    Job("decoding, one rank", (*DIGITS, "--decode-rounds", "8"), ({WORKERS: 1}, {WORKERS: 3}), ranks=1, steps=30),
    Job(
        "decoding, 4 workers",
        (*DIGITS, "--decode-rounds", "6", "--workers", "4"),
        ({WORKERS: 0}, {"ranks_per_node": 1}),
        steps=24,
    ),
    Job(
        "remote store",
        (*DIGITS, "--latency-ms", "5"),
        ({WORKERS: 1}, {WORKERS: 2}, {WORKERS: 4}, {"loader.data": "synthetic"}),
        steps=24,
    ),
    Job(
        "slow disk",
        RESNET,
        ({"storage.cache": "warm"}, {"storage.cache": "50%"}, {WORKERS: 2}),
        disk_bytes_per_s=12e6,
    ),
    Job(
        "slow disk, 200 Mbit",
        (*RESNET, "--workers", "1"),
        ({"storage.cache": "warm"}, {LINK: "unlimited"}),
        link="200Mbit",
        disk_bytes_per_s=8e6,
    ),
    Job(
        "short epochs",
        (*DIGITS, "--epoch", "6", "--workers", "2"),
        ({"loader.persistent_workers": True}, {WORKERS: 0}, {WORKERS: 4}),
        steps=18,
    ),
    Job(
        "wide model, remote store, 400 Mbit",
        (*DIGITS, "--latency-ms", "3", "--width", "48"),
        ({LINK: "150Mbit"}, {LINK: "unlimited"}, {WORKERS: 2}, {"network.sync": False}),
        link="400Mbit",
    ),
    Job(
        "slow disk, one rank, 2 workers",
        (*RESNET, "--workers", "2"),
        ({WORKERS: 0}, {"storage.cache": "warm"}, {"storage.cache": "25%"}),
        ranks=1,
        disk_bytes_per_s=5e6,
    ),
)


def unavailable(job: Job) -> str | None:
    storage.generate_once(PHOTOS, resnet34.generate)
    loader_job.prepare()
    return (job.link and Network.unavailable()) or (job.disk_bytes_per_s and SlowDisk.unavailable(PHOTOS)) or None


def run(job: Job, change: Settings, out: Path) -> None:
    """One trial. The link, the cache and the shape are changed from outside, and the rest by settings."""
    inside = dict(change)
    link, cache = inside.pop(LINK, job.link), inside.pop("storage.cache", "cold" if job.disk_bytes_per_s else "warm")
    ranks = int(inside.pop("nodes", 0) or inside.pop("ranks_per_node", job.ranks))
    if job.command[: len(RESNET)] == RESNET:
        drop_cache(PHOTOS) if cache == "cold" else prepare([str(PHOTOS)], str(cache))
    with ExitStack() as stack:
        network = stack.enter_context(Network(ranks, parse_bandwidth(link))) if link else None
        disk = stack.enter_context(SlowDisk(PHOTOS, read_bps=job.disk_bytes_per_s)) if job.disk_bytes_per_s else None
        cores = sorted(os.sched_getaffinity(0))[:2]  # the same shortage of cores on every machine

        def enter(rank: int) -> None:
            os.sched_setaffinity(0, cores)
            if disk:
                disk.enter()

        script, *args = job.command
        if any(run_job(script, args, out, ranks=ranks, steps=job.steps, settings=inside, network=network, enter=enter)):
            raise RuntimeError(f"{job.name} failed: see the logs in {out}")
