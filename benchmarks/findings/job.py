"""A DDP job with the habits that its arguments name."""

import contextlib
import gc
import os
import sys
import tempfile
import threading
import time
import tracemalloc
import warnings

import numpy as np
import torch
import torch.distributed as dist
from threadpoolctl import threadpool_limits
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

HABITS = set(sys.argv[1:])
CORES = len(os.sched_getaffinity(0))
warnings.simplefilter("ignore")
if "tracemalloc" in HABITS:
    tracemalloc.start()
if "opencv" in HABITS:
    import cv2
dist.init_process_group("gloo")
rank = dist.get_rank()
matrix, picture = np.random.rand(256, 256), np.random.randint(255, size=(640, 640, 3), dtype=np.uint8)


class Images(Dataset):
    def __len__(self):
        return 32 * (10 if HABITS & {"index_each_epoch", "short_epochs"} else 200)

    def __getitem__(self, index):
        if "blas" in HABITS:
            matrix @ matrix
        if "opencv" in HABITS:
            cv2.GaussianBlur(picture, (15, 15), 0)
        if "decode" in HABITS:
            sum(k * k for k in range(50_000))
        return torch.rand(3, 32, 32), index % 10


class Indexed(DistributedSampler):
    def __iter__(self):
        if "index_each_epoch" in HABITS:
            sorted(range(1_500_000), key=lambda k: k * 7919 % 1009)
        return super().__iter__()


class Smooth(torch.autograd.Function):
    @staticmethod
    def forward(context, logits):
        return logits.clone()

    @staticmethod
    def backward(context, gradient):
        sum(k * k for k in range(200_000))
        return gradient


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 48, 3, 2), nn.Flatten())
        self.head = nn.Linear(48 * 14 * 14, 10)
        self.spare = nn.Linear(8, 8) if "spare_layer" in HABITS else None

    def forward(self, inputs):
        logits = self.head(self.body(inputs))
        return Smooth.apply(logits) if "custom_backward" in HABITS else logits


def start_worker(worker):
    if "blas" in HABITS:
        threadpool_limits(CORES, "blas")
    if "opencv" in HABITS:
        cv2.setNumThreads(CORES)


def collate(samples):
    boxes = [torch.rand(4) for _ in range(48 * ("boxes" in HABITS))]
    return *torch.utils.data.default_collate(samples), boxes


def log_gradients(module, inputs, outputs):
    print(np.percentile(outputs[0].numpy(), [1, 50, 99]))


def label(inputs, name):
    return inputs * len(name)


def serialise_in_background():
    while True:
        repr([{"step": k} for k in range(30_000)])
        time.sleep(0.02)


@torch.no_grad()
def validate():
    net.eval()
    for (inputs,) in DataLoader(held_out, 16):
        net(inputs)
    net.train()


if "setup_threads" in HABITS:
    torch.set_num_threads(CORES)
    for _ in range(300):
        torch.ones(512, 512).exp()
    torch.set_num_threads(1)
net, data, held_out = Net(), Images(), TensorDataset(torch.rand(480, 3, 32, 32))
model = net
if not HABITS & {"no_ddp", "own_all_reduce"}:
    model = nn.parallel.DistributedDataParallel(net, find_unused_parameters="find_unused" in HABITS)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
sampler = Indexed(data)
workers = int("workers" in HABITS)
loader = DataLoader(data, 16, sampler=sampler, num_workers=workers, collate_fn=collate, worker_init_fn=start_worker)
scale = torch.compile(label, backend="eager") if "changing_argument" in HABITS else None
state = [torch.ones(2**18) for _ in range(100 * ("save" in HABITS))]
litter = [[k] for k in range(200_000 * ("collect" in HABITS))]
if "blas" in HABITS and not workers:
    threadpool_limits(CORES, "blas")
if "backward_hook" in HABITS:
    net.body[1].register_full_backward_hook(log_gradients)
if "gil" in HABITS and rank == 0:
    threading.Thread(target=serialise_in_background, daemon=True).start()
if "profiler" in HABITS:
    torch.profiler.profile(record_shapes=True).start()

step = 0
for epoch in range(100):
    sampler.set_epoch(epoch)
    for inputs, labels, _ in loader:
        step += 1
        optimizer.zero_grad()
        with torch.autograd.detect_anomaly() if "anomaly" in HABITS else contextlib.nullcontext():
            inputs = scale(inputs, f"step {step}") if scale else inputs
            loss = nn.functional.cross_entropy((net if "bypass_ddp" in HABITS else model)(inputs), labels)
            loss.backward()
        if "own_all_reduce" in HABITS:
            for parameter in net.parameters():
                dist.all_reduce(parameter.grad)
        optimizer.step()
        if "mean_loss" in HABITS:
            dist.all_reduce(loss.detach())
        if "gather_objects" in HABITS:
            dist.all_gather_object([None, None], [torch.rand(2) for _ in range(16)])
        if step % 10 == 0 and ("validate" in HABITS or ("validate_alone" in HABITS and rank == 0)):
            validate()
        if step % 10 == 0 and "save" in HABITS and rank == 0:
            with tempfile.TemporaryFile() as file:
                torch.save(state, file)
        if step % 10 == 0 and "collect" in HABITS:
            gc.collect()
        if "logger" in HABITS and rank == 0:
            time.sleep(0.01)
