"""A DDP loop that runs a block of steps each time that it is told to, and answers with what they took."""

import argparse
import contextlib
import json
import os
import resource
import time
from collections.abc import Callable
from multiprocessing.connection import Client
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Lengthened(nn.Module):
    """Multiplies matrices for a fixed time. That empties the caches as a model does, without a model's noise."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds
        self.matrices = torch.randn(1024, 64, 64).unbind()

    def churn(self, *_: Any) -> None:
        end, index = time.perf_counter() + self.seconds / 2, 0
        while time.perf_counter() < end:
            self.matrices[index % 1024].mm(self.matrices[0])
            index += 1

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        self.churn()
        inputs.register_hook(self.churn)
        return inputs


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("socket")
    parser.add_argument("step_ms", type=float)
    parser.add_argument("--traceml", action="store_true")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    layers = [nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)]
    if args.step_ms:
        layers.insert(1, Lengthened(args.step_ms / 1000))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = DataLoader(TensorDataset(torch.randn(8192, 32), torch.randint(10, (8192,))), 8)
    marked: Any = contextlib.nullcontext
    if args.traceml:
        import traceml_ai

        traceml_ai.init()
        marked = traceml_ai.trace_step
    batches = (batch for _ in iter(int, 1) for batch in loader)

    def step() -> None:
        inputs, targets = next(batches)
        with marked(model):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()

    serve(f"{args.socket}{dist.get_rank()}", step)


def serve(address: str, step: Callable[[], None]) -> None:
    with Client(address) as referee:
        while count := referee.recv():
            step()  # the pause before it is not the tracer's doing
            began = time.perf_counter()
            for _ in range(count):
                step()
            mean_ms = (time.perf_counter() - began) * 1000 / count
            with open("/proc/self/statm") as memory:
                resident = int(memory.read().split()[1]) * resource.getpagesize()
            referee.send_bytes(json.dumps({"ms": mean_ms, "rss": resident, "parent": os.getppid()}).encode())
    time.sleep(0.2)


if __name__ == "__main__":
    main()
