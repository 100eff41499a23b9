"""Updates its weights by hand, so only the marker shows where a step ends."""

import torch
import torch.distributed as dist
import toy
from torch.nn.parallel import DistributedDataParallel

import stallscope

args = toy.arguments()
dist.init_process_group("gloo")
model = DistributedDataParallel(toy.Net())
for _ in range(toy.EPOCHS):
    for inputs, targets in toy.sharded(args):
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
        toy.log(args, loss=loss.item())
        if args.variant != "unmarked":
            stallscope.step()
