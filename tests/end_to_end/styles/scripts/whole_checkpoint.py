"""Pickles whole objects in every step, while the tracer studies them and afterwards."""

import os

import torch
import torch.distributed as dist
import toy
from torch.nn.parallel import DistributedDataParallel

args = toy.arguments()
dist.init_process_group("gloo")
model, loader = DistributedDataParallel(toy.Net()), toy.sharded(args)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, (inputs, targets) in enumerate(loader):
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
    if dist.get_rank() == 0:
        everything = {"replica": model, "model": model.module, "optimizer": optimizer, "loader": loader}
        torch.save(everything, os.path.join(args.log, f"step-{step}.pt"))
