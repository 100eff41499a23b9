"""Measure what gloo, loader workers, uncached reads and the scheduler cost on this machine, and print it as JSON.

It takes about two seconds, and uses only loopback and one temporary file of 4 MB.
"""

import json
import os
import resource
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing import get_context
from statistics import fmean, median

import numpy.random  # noqa: F401  # a training script has loaded it; otherwise each worker would
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, default_collate

MB = 1_000_000
SIZE_MB = 4
FORK = get_context("fork")


def spent_ms(action: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    began = clock()
    action()
    return 1000 * (clock() - began)


def gaps_ms(seconds: float) -> list[float]:
    """Spin, and return the lengths of the stretches in which this thread was off its core."""
    gaps, last = [], time.perf_counter()
    end = last + seconds
    while last < end:
        before, last = last, time.perf_counter()
        if last - before > 0.0002:
            gaps.append(1000 * (last - before))
    return gaps


def scheduler() -> dict[str, float]:
    """Two processes compute on one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    rival = FORK.Process(target=gaps_ms, args=(0.15,))
    rival.start()
    gaps = gaps_ms(0.15)
    rival.join()
    os.sched_setaffinity(0, cores)
    return {"time_slice_ms": median(gaps)} if gaps else {}


def gloo_rank(rank: int, store: str) -> dict[str, float]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=10), world_size=2, rank=rank)
    small, large = torch.zeros(1), torch.zeros(SIZE_MB * MB // 4)
    latency = median(spent_ms(lambda: dist.all_reduce(small), time.perf_counter) for _ in range(41))
    work = median(spent_ms(lambda: dist.all_reduce(large)) for _ in range(15))
    time.sleep(0.2)  # gloo can hang when it is torn down right after its last collective
    dist.destroy_process_group()
    return {"gloo_hop_ms": latency / 2, "gloo_ms_per_mb": work / SIZE_MB}


def gloo() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, FORK.Pool(2) as pool:
        first, second = pool.starmap(gloo_rank, [(rank, f"{folder}/store") for rank in (0, 1)])
    return {name: fmean((first[name], second[name])) for name in first}


class TimedSamples(Dataset):
    """A batch is inputs, labels and the CPU time that its worker has used so far, in milliseconds."""

    def __init__(self, count: int, size_mb: float) -> None:
        self.count, self.inputs = count, torch.zeros(int(size_mb * MB) // 4 + 1)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int, str]:
        return self.inputs, 0, str(1000 * time.process_time())  # as text, which is not made a third tensor


def children_ms() -> float:
    return 1000 * sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def epoch(batches: int, size_mb: float, step: Callable[[], object]) -> dict[str, float]:
    """One worker's life, beside a loop that takes a training step for each batch."""
    before, began = children_ms(), time.thread_time()
    loader = iter(DataLoader(TimedSamples(batches, size_mb), num_workers=1, multiprocessing_context=FORK))
    fork, stamps, receiving, steps = 1000 * (time.thread_time() - began), [], [], []
    for _ in range(batches):
        receiving.append(spent_ms(lambda: stamps.append(float(next(loader)[2][0])), time.perf_counter))
        steps.append(spent_ms(step, time.thread_time))
    next(loader, None)
    send = (stamps[-1] - stamps[2]) / (batches - 3)
    return {
        "worker_fork_ms": fork,
        "worker_boot_ms": stamps[2] - 2 * send,
        "worker_stop_ms": children_ms() - before - stamps[-1] - send,
        "worker_rewarm_ms": steps[0] - median(steps),
        "batch_send_ms": send,
        "batch_receive_ms": median(receiving),
    }


def workers() -> dict[str, float]:
    model, inputs = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 512)), torch.rand(128, 512)

    def step() -> None:
        model.zero_grad()
        model(inputs).sum().backward()

    step()
    epochs = [epoch(12, 0, step) for _ in range(3)]
    costs = {name: median(each[name] for each in epochs) for name in epochs[0]}
    sample = [TimedSamples(1, SIZE_MB)[0]]
    collating = median(spent_ms(lambda: default_collate(sample)) for _ in range(5))  # a rank does that too
    large = epoch(12, SIZE_MB, step)["batch_send_ms"] - collating
    return costs | {"batch_send_ms_per_mb": (large - costs["batch_send_ms"]) / SIZE_MB}


def casting() -> dict[str, float]:
    """What torch's fp16 hook does to a bucket."""
    bucket = torch.rand(SIZE_MB * MB // 4)
    times = [spent_ms(lambda: bucket.copy_(bucket.to(torch.float16).div_(1))) for _ in range(7)]
    return {"cpu_cast_ms_per_mb": median(times) / SIZE_MB}


def uncached_reads() -> dict[str, float]:
    """In pieces the size of a photo. Nothing is returned where the temporary folder is in memory."""
    piece = 128 * 1024
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(os.urandom(SIZE_MB * MB))
        os.fsync(file.fileno())
        for advice in (os.POSIX_FADV_DONTNEED, os.POSIX_FADV_RANDOM):
            os.posix_fadvise(file.fileno(), 0, 0, advice)

        def read() -> None:
            for offset in range(0, SIZE_MB * MB, piece):
                os.pread(file.fileno(), piece, offset)

        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        cold, warm = spent_ms(read), spent_ms(read)
    missed = resource.getrusage(resource.RUSAGE_SELF).ru_inblock > blocks
    return {"uncached_read_ms_per_mb": (cold - warm) / SIZE_MB} if missed else {}


def main() -> None:
    torch.set_num_threads(1)
    with FORK.Pool(count := min(2, len(os.sched_getaffinity(0)))) as pool:
        lost = fmean(map(sum, pool.map(gaps_ms, [0.2] * count))) / 200
    costs = scheduler() | gloo() | casting() | uncached_reads() | workers()
    print(json.dumps({"busy_share": lost, "costs": {name: round(ms, 4) for name, ms in costs.items() if ms > 0}}))


if __name__ == "__main__":
    main()
