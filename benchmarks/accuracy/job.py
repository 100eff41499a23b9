"""An ordinary DDP script around the workloads' models and data, which can be told to really do a slow thing.

It knows nothing of the tracer, and prints the mean step that its own clock saw.
"""

import argparse
import contextlib
import functools
import gc
import hashlib
import itertools
import os
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, default_collate

from stallscope.workloads import digits, resnet34, transformer

WARMUP = 5
EPOCH_STEPS = 10  # where workers start again, and between checkpoints
WAITING_S = 0.08


class Delayed(torch.autograd.Function):
    """Passes a tensor on, and takes time to do so in each pass."""

    @staticmethod
    def forward(context: Any, values: Any, spend: Callable[[float], None], forward_s: float, backward_s: float) -> Any:
        context.delay = functools.partial(spend, backward_s)
        return spend(forward_s) or values.clone()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return context.delay() or gradients[0], None, None, None


class Waiting(torch.nn.Sequential):
    """A small model that mostly waits, as for a device, in proportion to its input. Many ranks fit on few cores."""

    def __init__(self) -> None:
        super().__init__(torch.nn.Linear(digits.SIDE**2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        seconds = WAITING_S * images.shape[-1] / digits.SIDE
        pixels = torch.nn.functional.adaptive_avg_pool2d(images, digits.SIDE).flatten(1)
        return Delayed.apply(super().forward(pixels), time.sleep, seconds / 3, 2 * seconds / 3)


WORKLOADS: dict[str, tuple[Any, Any, int]] = {  # data set, model, batch size
    "digits": (digits.Digits, digits.build_model, 8),
    "resnet34": (lambda root: resnet34.Photos(root, 64), lambda: resnet34.build_model(8), 16),
    "transformer": (transformer.Tokens, lambda: transformer.build_model(96), 4),
    "waiting": (digits.Digits, Waiting, 8),
}


class Habits:
    """`NAME=WHO=MS`: a slow thing, who does it, and its time per step. WHO is `all`, a rank, or `moving` for turns."""

    def __init__(self, words: list[str], rank: int, ranks: int) -> None:
        self._habits = {name: (who, float(ms) / 1000) for name, who, ms in (word.split("=") for word in words)}
        self._rank, self._ranks = rank, ranks

    def __contains__(self, name: str) -> bool:
        return name in self._habits

    def seconds(self, name: str, step: int | None = None) -> float:
        """What the habit takes on this rank in this step, or else whenever it strikes."""
        who, seconds = self._habits.get(name, ("all", 0))
        turn = self._rank if step is None else step // 3 % self._ranks
        return seconds * (who.replace("moving", str(turn)) in ("all", str(self._rank)))


def hash_for(seconds: float) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        hashlib.sha256(bytes(5_000)).digest()


class Samples(Dataset[Any]):
    def __init__(self, inner: Any, habits: Habits, batch_size: int) -> None:
        self.inner, self.habits, self.batch_size = inner, habits, batch_size
        self.made = itertools.count()

    def __len__(self) -> int:
        return len(self.inner)

    def __getitem__(self, index: int) -> Any:
        step = next(self.made) // self.batch_size
        if seconds := self.habits.seconds("decode", step):
            hash_for(seconds / self.batch_size)
        if seconds := self.habits.seconds("remote", step):
            time.sleep(seconds / self.batch_size)
        return self.inner[index]


class Repeated(torch.nn.Module):
    """The mean of the model's outputs over several copies of the batch, as in batch augmentation."""

    def __init__(self, model: torch.nn.Module, times: int) -> None:
        super().__init__()
        self.model, self.times = model, times

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.model(torch.cat([inputs] * self.times)).unflatten(0, (self.times, -1)).mean(0)


class OnDevice(torch.nn.Module):
    """The model, on a device that makes both passes wait for `delay_s` in all."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: torch.Tensor, delay_s: float) -> torch.Tensor:
        return Delayed.apply(self.model(inputs), time.sleep, delay_s / 3, 2 * delay_s / 3)


def connect_to_database(ready_at: float, worker: int) -> None:
    time.sleep(max(0, ready_at - time.monotonic()))


def of_uneven_length(source: Iterator[Any], excess: float) -> Iterator[Any]:
    """Cuts each batch to a random length, so that the longest of the ranks' exceeds the others by about this share."""
    chooser, spread = random.Random(dist.get_rank()), min(0.9, 2.5 * excess)  # of 4 draws: 0.4 of the range
    for inputs, targets in source:
        length = round(inputs.shape[-1] * chooser.uniform(1 - spread, 1))
        yield inputs[..., :length], targets[..., :length] if targets.ndim > 1 else targets


def heap_collected_in(seconds: float) -> list[list[int]]:
    if not seconds:
        return []
    heap = [[index] for index in range(100_000)]
    began = time.thread_time()
    gc.collect()
    return [[index] for index in range(int(len(heap) * seconds / (time.thread_time() - began)))]


def batches(dataset: Any, batch_size: int, args: argparse.Namespace, habits: Habits) -> Iterator[Any]:
    def get_batch() -> Any:
        return default_collate([dataset[chooser.randrange(len(dataset))] for _ in range(batch_size)])

    chooser = random.Random(dist.get_rank())
    if args.loading == "none":
        yield from itertools.repeat(get_batch())
    while args.loading == "function":
        yield get_batch()
    start_s = EPOCH_STEPS * habits.seconds("restart")
    if start_s:
        dataset = Subset(dataset, range(EPOCH_STEPS * batch_size * dist.get_world_size()))
    sampler: DistributedSampler[Any] = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size, sampler=sampler, num_workers=args.workers)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        loader.worker_init_fn = functools.partial(connect_to_database, time.monotonic() + start_s)
        yield from loader


def learn(model: Any, batch: Any, step: int, habits: Habits, extra_backward_s: float) -> None:
    outputs = model(batch[0], habits.seconds("slow-device", step)) if "slow-device" in habits else model(batch[0])
    if seconds := habits.seconds("slow-backward", step) + extra_backward_s:
        outputs = Delayed.apply(outputs, hash_for, 0, seconds)
    torch.nn.functional.cross_entropy(outputs.flatten(0, -2), batch[1].flatten()).backward()


def between_steps(model: Any, step: int, habits: Habits, scratch: Path) -> None:
    if seconds := habits.seconds("logger", step):
        time.sleep(seconds)
    if seconds := habits.seconds("metrics", step):
        hash_for(seconds)
    if habits.seconds("collect", step):
        gc.collect()
    if habits.seconds("checkpoint", step) and step % EPOCH_STEPS == EPOCH_STEPS - 2:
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
    heap = heap_collected_in(habits.seconds("collect"))
    make_dataset, make_model, batch_size = WORKLOADS[args.workload]
    model = Repeated(make_model(), 4) if args.large else make_model()
    model = OnDevice(model) if "slow-device" in habits else model
    model = model if args.no_sync else DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    marked: Any = contextlib.nullcontext
    if args.traceml:
        import traceml_ai

        traceml_ai.init()
        marked = traceml_ai.trace_step

    ends = []
    source = batches(Samples(make_dataset(args.data / args.workload), habits, batch_size), batch_size, args, habits)
    if "lengths" in habits:
        source = of_uneven_length(source, habits.seconds("lengths") / WAITING_S)
    for step, batch in zip(range(args.steps), source, strict=False):
        with marked(model):
            optimizer.zero_grad()
            learn(model, batch, step, habits, args.extra_backward_ms / 1000)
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
