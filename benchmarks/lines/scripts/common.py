"""What the jobs share. Each takes the name of one fault, and times that fault's line itself."""

import atexit
import sys
import time

import torch
from torch import nn

FAULT = sys.argv[1]
WARMUP = 5


class Stopwatch:
    def __init__(self) -> None:
        self.steps, self.seconds, self.began = 0, 0.0, 0.0
        atexit.register(lambda: print(f"TRUTH {self.seconds * 1000 / max(1, self.steps - WARMUP)}", flush=True))

    def __enter__(self) -> None:
        self.began = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.seconds += (time.perf_counter() - self.began) * (self.steps >= WARMUP)


def network() -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(3, 24, 3), nn.ReLU(), nn.Conv2d(24, 32, 3, 2), nn.Flatten(), nn.Linear(6272, 10))


def images(count: int = 4096) -> torch.utils.data.TensorDataset:
    return torch.utils.data.TensorDataset(torch.randn(count, 3, 32, 32), torch.randint(10, (count,)))


watch = Stopwatch()
