"""Models whose gradients are spread over the backward pass in different ways. The data is random and in memory."""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CLASSES = 10


def dense_head() -> tuple[nn.Module, torch.Tensor]:
    """The head holds 98% of the gradients and is ready first. The convolutions take most of the time."""
    stages = [
        nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(pool))
        for before, after, pool in ((3, 16, 1), (16, 32, 2), (32, 32, 2))
    ]
    head = [nn.Flatten(), nn.Linear(32 * 8 * 8, 352), nn.ReLU(), nn.Linear(352, CLASSES)]
    return nn.Sequential(*stages, *head), torch.rand(16, 3, 32, 32)


def embedding() -> tuple[nn.Module, torch.Tensor]:
    """The table holds 92% of the gradients and is ready last, so none of its traffic is hidden."""
    mixing = [nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 16), nn.Flatten()]
    model = nn.Sequential(nn.Embedding(12_000, 64), *mixing, nn.Linear(16 * 64, CLASSES))
    return model, torch.randint(12_000, (32, 64))


def even_blocks() -> tuple[nn.Module, torch.Tensor]:
    """Eight equal blocks fill four buckets at an even pace."""
    blocks = [nn.Sequential(nn.Linear(384, 384), nn.LayerNorm(384), nn.ReLU()) for _ in range(8)]
    return nn.Sequential(*blocks), torch.rand(192, 384)


SHAPES = {shape.__name__: shape for shape in (dense_head, embedding, even_blocks)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--bucket-mb", type=float)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    module, inputs = SHAPES[args.shape]()
    model, targets = DistributedDataParallel(module, bucket_cap_mb=args.bucket_mb), torch.arange(len(inputs)) % CLASSES
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for _ in range(10_000):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()


if __name__ == "__main__":
    main()
