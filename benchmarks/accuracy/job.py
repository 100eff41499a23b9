"""An ordinary DDP script around the workloads' models and data, which can be told to really do a slow thing.

It knows nothing of the tracer, and prints the mean step that its own clock saw.
"""

import argparse
import contextlib
import gc
import hashlib
import itertools
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, default_collate

from stallscope.workloads import digits, resnet34, transformer

WARMUP = 5
WORKLOADS: dict[str, tuple[Any, Any, int]] = {  # data set, model, batch size
    "digits": (digits.Digits, digits.build_model, 8),
    "resnet34": (lambda root: resnet34.Photos(root, 64), lambda: resnet34.build_model(8), 16),
    "transformer": (transformer.Tokens, lambda: transformer.build_model(96), 4),
}


class Habits:
    """`NAME=WHO`: a slow thing, and who does it: `all`, a rank, or `moving` for ranks that take turns."""

    def __init__(self, words: list[str], rank: int, ranks: int) -> None:
        self._who = dict(word.split("=") for word in words)
        self._rank, self._ranks = rank, ranks

    def __contains__(self, name: str) -> bool:
        return name in self._who

    def now(self, name: str, step: int) -> bool:
        turn = str(step // 3 % self._ranks)
        return self._who.get(name, "").replace("moving", turn) in ("all", str(self._rank))


def hash_for(seconds: float) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        hashlib.sha256(bytes(20_000)).digest()


class Samples(Dataset[Any]):
    def __init__(self, inner: Any, habits: Habits, batch_size: int) -> None:
        self.inner, self.habits, self.batch_size = inner, habits, batch_size
        self.made = itertools.count()

    def __len__(self) -> int:
        return len(self.inner)

    def __getitem__(self, index: int) -> Any:
        step = next(self.made) // self.batch_size
        if self.habits.now("decode", step):
            hash_for(0.12 / self.batch_size)
        if self.habits.now("remote", step):
            time.sleep(0.16 / self.batch_size)
        return self.inner[index]


class Repeated(torch.nn.Module):
    """The mean of the model's outputs over several copies of the batch, as in batch augmentation."""

    def __init__(self, model: torch.nn.Module, times: int) -> None:
        super().__init__()
        self.model, self.times = model, times

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.model(torch.cat([inputs] * self.times)).unflatten(0, (self.times, -1)).mean(0)


def connect_to_database(worker: int) -> None:
    time.sleep(0.25)


def batches(dataset: Any, batch_size: int, args: argparse.Namespace, habits: Habits) -> Iterator[Any]:
    def get_batch() -> Any:
        return default_collate([dataset[chooser.randrange(len(dataset))] for _ in range(batch_size)])

    chooser = random.Random(dist.get_rank())
    if args.loading == "none":
        yield from itertools.repeat(get_batch())
    while args.loading == "function":
        yield get_batch()
    restarts = habits.now("restart", 0)
    if restarts:
        dataset = Subset(dataset, range(3 * batch_size * dist.get_world_size()))
    sampler: DistributedSampler[Any] = DistributedSampler(dataset)
    start = connect_to_database if restarts else None
    loader = DataLoader(dataset, batch_size, sampler=sampler, num_workers=args.workers, worker_init_fn=start)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def learn(model: Any, batch: Any, step: int, habits: Habits) -> None:
    outputs = model(batch[0])
    if habits.now("slow-backward", step):
        outputs.register_hook(lambda gradient: hash_for(0.08))
    if habits.now("slow-device", step):
        outputs.register_hook(lambda gradient: time.sleep(0.08))
    torch.nn.functional.cross_entropy(outputs.flatten(0, -2), batch[1].flatten()).backward()


def between_steps(model: Any, step: int, habits: Habits, scratch: Path) -> None:
    if habits.now("logger", step):
        time.sleep(0.08)
    if habits.now("metrics", step):
        hash_for(0.08)
    if habits.now("collect", step):
        gc.collect()
    if habits.now("checkpoint", step) and step % 10 == 9:
        with open(scratch / f"model-{dist.get_rank()}.pt", "wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())
    for _ in range(200 if "chatter" in habits else 0):
        dist.all_reduce(torch.zeros(4))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("data", type=Path)
    parser.add_argument("habits", nargs="*")
    parser.add_argument("--steps", type=int, default=35)
    parser.add_argument("--large", action="store_true", help="several times the compute for the same traffic")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--loading", choices=["loader", "function", "none"], default="loader")
    parser.add_argument("--pause-ms", type=float, default=0)
    parser.add_argument("--extra-backward-ms", type=float, default=0)
    parser.add_argument("--no-sync", action="store_true")
    parser.add_argument("--traceml", action="store_true", help="mark the steps, as TraceML needs")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    habits = Habits(args.habits, dist.get_rank(), dist.get_world_size())
    if "threads" in habits:
        torch.set_num_threads(os.cpu_count() or 1)
    heap = [[index] for index in range(2_000_000 if "collect" in habits else 0)]
    make_dataset, make_model, batch_size = WORKLOADS[args.workload]
    model = Repeated(make_model(), 4) if args.large else make_model()
    model = model if args.no_sync else DistributedDataParallel(model)
    if args.extra_backward_ms:
        [*model.parameters()][-1].register_hook(lambda gradient: hash_for(args.extra_backward_ms / 1000))
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    marked: Any = contextlib.nullcontext
    if args.traceml:
        import traceml_ai

        traceml_ai.init()
        marked = traceml_ai.trace_step

    ends = []
    source = batches(Samples(make_dataset(args.data / args.workload), habits, batch_size), batch_size, args, habits)
    for step, batch in zip(range(args.steps), source, strict=False):
        with marked(model):
            optimizer.zero_grad()
            learn(model, batch, step, habits)
            optimizer.step()
            ends.append(time.perf_counter())
            between_steps(model, step, habits, args.data)
            if args.pause_ms:
                time.sleep(args.pause_ms / 1000)
    print(f"step_ms {(ends[-1] - ends[WARMUP - 1]) * 1000 / (len(ends) - WARMUP)} with {len(heap)} objects", flush=True)
    dist.barrier()
    time.sleep(0.2 * args.traceml)  # gloo can hang when it is torn down right after a collective


if __name__ == "__main__":
    main()
