"""One small model, trained in each parallel style, which can be told to really do a slow thing.

The model mostly waits, as for a device, so that four ranks fit on two cores. The script knows nothing of the tracer. It
prints its losses, and the mean step that its own clock saw.
"""

import argparse
import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from benchmarks.accuracy.job import Delayed, Habits, hash_for

WARMUP, STEPS = 2, 10
WIDTH, ROWS, LENGTH, BLOCKS = 128, 16, 16, 4
SHORT, LONG = 0.25, 1.75  # of the usual length
PIPELINE_LENGTH = 64  # so that a micro-batch's activations are too large to pass a shaped link in one burst
Train = Callable[[torch.Tensor, torch.Tensor], torch.Tensor | None]


class Block(nn.Module):
    """Waits `seconds` for each token, a third of it in the forward pass, times the next of `costs`."""

    def __init__(self, number: int, seconds: float, costs: Iterable[float]) -> None:
        super().__init__()
        torch.manual_seed(number)
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.seconds, self.costs = seconds, iter(costs)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        seconds = self.seconds * tokens.shape[0] * tokens.shape[1] * next(self.costs)
        return tokens + self.down(Delayed.apply(self.up(tokens).relu(), time.sleep, seconds / 3, 2 * seconds / 3))


class Batches(Dataset[Any]):
    def __init__(self, seed: int, lengths: list[int], habits: Habits) -> None:
        self.seed, self.lengths, self.habits = seed, lengths, habits

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, step: int) -> Any:
        hash_for(self.habits.seconds("decode"))
        if seconds := self.habits.seconds("remote"):
            time.sleep(seconds)
        generator = torch.Generator().manual_seed(1000 * self.seed + step)
        tokens = torch.randn(ROWS, self.lengths[step], 1, generator=generator).repeat(1, 1, WIDTH)
        return tokens, tokens.tanh()


def uneven(seed: int, count: int) -> list[float]:
    """Short and long ones in a random order. Their mean is 1."""
    return random.Random(seed).sample([SHORT, LONG] * (count // 2), count)


def microbatch_costs(seed: int, count: int) -> Iterator[float]:
    """A pipeline needs equal shapes. Packed sequences have those, and cost more the longer their pieces are."""
    for turn in itertools.count():
        yield from uneven(1000 * seed + turn, count)


def shard(model: nn.Sequential, mesh: DeviceMesh, **options: Any) -> None:
    for block in model:
        fully_shard(block, mesh=mesh, **options)
    fully_shard(model, mesh=mesh, **options)


def replicated_or_sharded(style: str, model: nn.Sequential, mesh: DeviceMesh) -> tuple[Train, Any]:
    names, wrapped = mesh.mesh_dim_names or (), nn.Module()
    if "tp" in names:
        for block in model:
            parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if style == "fsdp2" and names != ("tp",):
        shard(model, mesh["dp"] if "tp" in names else mesh)
    if style == "fsdp":
        wrapped = FullyShardedDataParallel(
            model, auto_wrap_policy=ModuleWrapPolicy([Block]), device_id=torch.device("cpu")
        )
    else:
        wrapped = DistributedDataParallel(model) if style == "zero" else model

    def train(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        loss = mse_loss(wrapped(tokens), targets)
        loss.backward()
        return loss

    if style == "zero":
        return train, ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.SGD, lr=0.01)
    return train, (HandWrittenZero if style == "by-hand" else torch.optim.SGD)(wrapped.parameters(), lr=0.01)


class HandWrittenZero(torch.optim.Optimizer):
    """Each rank updates a slice of each parameter, with asynchronous collectives and no wrapper."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__([each for each in parameters if each.ndim > 1], {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group, ranks = self.param_groups[0], dist.get_world_size()
        slices = [each.chunk(ranks)[dist.get_rank()].clone() for each in group["params"]]
        gradients = [torch.empty_like(own) for own in slices]
        pairs = zip(gradients, group["params"], strict=True)
        reductions = [dist.reduce_scatter_tensor(own, whole.grad, async_op=True) for own, whole in pairs]
        gathers = []
        for whole, own, gradient, reduction in zip(group["params"], slices, gradients, reductions, strict=True):
            reduction.wait()
            gathers.append(dist.all_gather_into_tensor(whole, own - group["lr"] / ranks * gradient, async_op=True))
        for gather in gathers:
            gather.wait()


def pipelined(args: argparse.Namespace, block: Callable[[int], Block], mesh: DeviceMesh) -> tuple[Train, Any]:
    ends, place, ranks = (
        list(itertools.accumulate(args.split, initial=0)),
        mesh["pp"].get_local_rank(),
        mesh["pp"].size(),
    )
    example, stages = torch.zeros(ROWS // args.microbatches // args.runs, PIPELINE_LENGTH, WIDTH), []
    for index in range(place, len(args.split), ranks):
        model = nn.Sequential(*map(block, range(ends[index], ends[index + 1])))
        if mesh.ndim > 1:
            shard(model, mesh["dp"], reshard_after_forward=False)
        shapes = {
            "input_args": example.clone().requires_grad_(index > 0),
            "output_args": example.clone().requires_grad_(),
        }
        group = mesh["pp"].get_group()
        stages.append(pipelining.PipelineStage(model, index, len(args.split), example.device, group=group, **shapes))
    kind = getattr(pipelining, f"Schedule{args.style}")
    schedule = kind(stages if len(stages) > 1 else stages[0], args.microbatches, loss_fn=mse_loss)

    def train(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor | None:
        losses: list[torch.Tensor] = []
        for inputs, wanted in zip(tokens.chunk(args.runs), targets.chunk(args.runs), strict=True):
            last = {"target": wanted, "losses": losses} if stages[-1].is_last else {}
            schedule.step(*[inputs] * stages[0].is_first, **last)
        return torch.stack(losses).mean() if losses else None

    return train, torch.optim.SGD([each for stage in stages for each in stage.submod.parameters()], lr=0.01)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("style", help="fsdp2, fsdp, zero, by-hand, or a pipeline schedule such as 1F1B")
    parser.add_argument("mesh", help="its dimensions, outermost first: dp=2,tp=2")
    parser.add_argument("habits", nargs="*")
    parser.add_argument("--wait-ms", type=float, default=160, help="of a rank, in a step")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--split", type=lambda text: [int(each) for each in text.split(",")], help="blocks by stage")
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--runs", type=int, default=1, help="of the schedule, in a step")
    parser.add_argument("--uneven", action="store_true")
    args = parser.parse_intermixed_args()
    dist.init_process_group("gloo")
    names, sizes = zip(*(each.split("=") for each in args.mesh.split(",")), strict=True)
    mesh = init_device_mesh("cpu", tuple(map(int, sizes)), mesh_dim_names=names)
    habits = Habits(args.habits, dist.get_rank(), dist.get_world_size())
    coordinates = zip(names, mesh.get_coordinate() or (), strict=True)
    replica = sum(at * 10**axis for axis, (name, at) in enumerate(coordinates) if name not in ("tp", "pp"))

    length, blocks = (PIPELINE_LENGTH, sum(args.split) / mesh["pp"].size()) if args.split else (LENGTH, BLOCKS)
    per_token = (args.wait_ms / 1000 + habits.seconds("slow-device")) / blocks / (ROWS * length)
    scales = [1.0] * args.steps
    if args.uneven and not args.split:  # in each step, half of the replicas have the long samples
        scales = [SHORT + LONG - scale if replica % 2 else scale for scale in uneven(0, args.steps)]

    def block(number: int) -> Block:
        costs = microbatch_costs(replica, args.microbatches) if args.uneven and args.split else itertools.repeat(1.0)
        return Block(number, per_token, costs)

    if args.split:
        train, optimizer = pipelined(args, block, mesh)
    else:
        train, optimizer = replicated_or_sharded(args.style, nn.Sequential(*map(block, range(BLOCKS))), mesh)
    batches = Batches(replica, [round(length * scale) for scale in [1.0] * WARMUP + scales], habits)
    ends, losses = [], []
    for tokens, targets in DataLoader(batches, batch_size=None):
        if seconds := habits.seconds("logger"):
            time.sleep(seconds)
        optimizer.zero_grad()
        losses.append(train(tokens, targets))
        optimizer.step()
        ends.append(time.perf_counter())
    print("losses", *(loss.item().hex() for loss in losses if loss is not None))
    print("step_ms", (ends[-1] - ends[WARMUP - 1]) / args.steps * 1000)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
