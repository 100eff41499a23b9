"""A DDP script that starts to do a slow thing at a given step. It knows nothing of the tracer.

Its model mostly waits, as the host of an accelerator does, so that many jobs fit on one machine at once.
"""

import argparse
import contextlib
import hashlib
import os
import random
import socket
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

FAULTS = ("logger", "metrics", "decode", "remote", "device", "link")
_SO_MAX_PACING_RATE = 47
_JITTER = 0.03  # of the model's time, as batches of uneven length give


def hash_for(seconds: float) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        hashlib.sha256(bytes(20_000)).digest()


class Fault:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.step = args, 0
        self.afflicted = args.rank in (None, dist.get_rank())

    def seconds(self, name: str) -> float:
        """How long this slow thing takes in the current step."""
        args = self.args
        if name != args.fault or not self.afflicted or self.step < args.start or (self.step - args.start) % args.every:
            return 0
        return args.size * args.step_ms / 1000 * args.every


class Samples(Dataset[Any]):
    def __init__(self, fault: Fault, count: int) -> None:
        self.fault, self.count = fault, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> torch.Tensor:
        if seconds := self.fault.seconds("decode"):
            hash_for(seconds)
        if seconds := self.fault.seconds("remote"):
            time.sleep(seconds)
        return torch.randn(64)


class Model(torch.nn.Linear):
    def __init__(self, fault: Fault, outputs: int) -> None:
        super().__init__(64, outputs)
        self.fault, self.jitter = fault, random.Random(os.getpid())

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return super().forward(self.on_device(inputs))

    def on_device(self, inputs: torch.Tensor) -> torch.Tensor:
        args = self.fault.args
        if args.computes:
            return inputs + torch.nn.functional.conv2d(torch.ones(16, 64, 48, 48), torch.zeros(64, 64, 3, 3)).max()
        return wait(inputs, args.step_ms / 1000 * self.jitter.gauss(1, _JITTER) + self.fault.seconds("device"))


def wait(inputs: torch.Tensor, seconds: float) -> torch.Tensor:
    """The wait is in the line that makes the result, or it would be taken for work on the side."""
    return time.sleep(seconds) or inputs


def slow_down_link(bytes_per_s: float) -> None:
    """The kernel paces this process's own sockets."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as own:
            own.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, int(bytes_per_s))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--step-ms", type=float, required=True)
    parser.add_argument("--computes", action="store_true", help="the model works on a core, however long that takes")
    parser.add_argument("--fault", choices=FAULTS)
    parser.add_argument("--rank", type=int, help="the one rank that has the fault")
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--size", type=float, default=0, help="the fault's share of the healthy step")
    parser.add_argument("--every", type=int, default=1, help="the same cost, in one step of so many")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    fault = Fault(args)
    model = DistributedDataParallel(Model(fault, 4096 if args.fault == "link" else 16))
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for batch in DataLoader(Samples(fault, args.steps)):
        if fault.step == args.start and (seconds := fault.seconds("link")):
            slow_down_link(sum(each.nbytes for each in model.parameters()) / seconds)
        if seconds := fault.seconds("logger"):
            time.sleep(seconds)
        if seconds := fault.seconds("metrics"):
            hash_for(seconds)
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        fault.step += 1
    dist.barrier()


if __name__ == "__main__":
    main()
