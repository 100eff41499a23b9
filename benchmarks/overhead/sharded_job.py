"""A loop like that of job.py, with a model of 24 blocks under FSDP2. A step has three collectives for each block."""

import sys

import torch
import torch.distributed as dist
from job import Lengthened, serve
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

BLOCKS = 24


def main() -> None:
    address, step_ms = sys.argv[1:]
    mesh = init_device_mesh("cpu", (2,))
    work = Lengthened(float(step_ms) / 1000 / BLOCKS)
    blocks = [fully_shard(nn.Sequential(nn.Linear(32, 32), nn.ReLU()), mesh=mesh) for _ in range(BLOCKS)]
    model = nn.Sequential(*(layer for block in blocks for layer in (block, work)), nn.Linear(32, 10))
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = DataLoader(TensorDataset(torch.randn(8192, 32), torch.randint(10, (8192,))), 8)
    batches = (batch for _ in iter(int, 1) for batch in loader)

    def step() -> None:
        inputs, targets = next(batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()

    serve(f"{address}{dist.get_rank()}", step)


if __name__ == "__main__":
    main()
