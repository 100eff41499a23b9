"""A small DDP job whose loader, threads and gradients can be set up badly."""

import argparse
import random
import time
import zlib

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

BATCH = 8


class Samples(Dataset):
    def __init__(self, count: int, args: argparse.Namespace) -> None:
        self.count, self.args = count, args
        self.record = np.random.default_rng(0).integers(0, 16, 1000 * args.native, np.uint8).tobytes()

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if wait_ms := self.args.wait_ms:
            time.sleep((random.expovariate(1 / wait_ms) if self.args.uneven else wait_ms) / 1000)
        zlib.compress(self.record)  # releases the GIL
        sum(number * number for number in range(1000 * self.args.python))
        return torch.rand(3, self.args.side, self.args.side), index % 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--width", type=int, default=24, help="of the convolutions")
    parser.add_argument("--head", type=int, default=16, help="width of the dense layers, which hold most gradients")
    parser.add_argument("--side", type=int, default=32, help="of a sample, of which the model sees a crop")
    parser.add_argument("--wait-ms", type=float, default=0, help="for a remote store, for each sample")
    parser.add_argument("--uneven", action="store_true", help="those waits vary")
    parser.add_argument("--native", type=int, default=0, help="kB that each sample compresses")
    parser.add_argument("--python", type=int, default=0, help="thousands of turns of a Python loop for each sample")
    parser.add_argument("--connect-ms", type=float, default=0, help="that a new worker waits")
    parser.add_argument("--epoch", type=int, default=1000, help="batches")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    dist.init_process_group("gloo")
    samples = Samples(BATCH * args.epoch * dist.get_world_size(), args)
    sampler = DistributedSampler(samples)

    def connect(worker: int) -> None:
        time.sleep(args.connect_ms / 1000)

    loader = DataLoader(samples, BATCH, sampler=sampler, num_workers=args.workers, worker_init_fn=connect)
    width, head = args.width, args.head
    layers = [nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, padding=1), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, head), nn.Linear(head, head)]
    model = DistributedDataParallel(nn.Sequential(*layers, nn.Linear(head, 10)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(1000):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[..., :32, :32]), targets).backward()
            optimizer.step()


if __name__ == "__main__":
    main()
