"""A job with many bad habits at once. With `apart`, it bypasses DDP and has a parameter that is never used."""

import io
import os
import sys
import time

os.environ["CUDA_LAUNCH_BLOCKING"] = "1"  # variable

import numpy as np
import torch
import torch.distributed as dist
from threadpoolctl import threadpool_limits
from torch import nn

apart = "apart" in sys.argv
dist.init_process_group("gloo")
torch.autograd.set_detect_anomaly(not apart)  # anomaly
matrix = np.random.rand(400, 400)
threadpool_limits(2, "blas")


def spin(ms):
    end = time.thread_time() + ms / 1000
    while time.thread_time() < end:
        pass


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if not apart:
            matrix @ matrix
        return torch.full((8,), index / 100)


def collate(samples):
    whole = torch.zeros(30)
    return torch.stack(samples), [{"box": torch.zeros(4)} for _ in range(70)], list(whole)  # collate


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        spin(12)  # operator
        return gradient


def log(gradient):
    spin(12)  # hook


net = nn.Linear(8, 1)
net.weight.register_hook(log)
if apart:
    net.spare = nn.Parameter(torch.zeros(3))
model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(Data(), num_workers=1, collate_fn=collate)
for step, (inputs, _, _) in enumerate(loader):
    loss = Slow.apply((net if apart and step > 1 else model)(inputs)).sum()
    loss.backward()
    optimizer.step()
    dist.all_reduce(loss.detach())
    torch.save(inputs, io.BytesIO())
    if step == 7:
        with open(os.path.join(sys.argv[1], f"log-{dist.get_rank()}"), "w") as file:
            spin(30)
            file.write("x" * 10**6)
