"""torch.compile around different things. It stores the compiler's own counts after each step."""

import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
import toy
from torch._dynamo.utils import counters
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

args = toy.arguments()
dist.init_process_group("gloo")


def slow_backend(graph, inputs):
    time.sleep(0.5)
    return graph.forward


def train_step(inputs, targets):
    loss = mse_loss(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    update()
    return loss


model = toy.Net()
if args.variant == "inside":
    model = torch.compile(model, backend="eager", fullgraph=True)
elif args.variant == "in-place":
    model.compile(backend=slow_backend, fullgraph=True, dynamic=False)
if args.variant != "step-alone":
    model = DistributedDataParallel(model)
if args.variant in ("aot_eager", "inductor"):
    model = torch.compile(model, backend=args.variant)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
update = torch.compile(optimizer.step, backend="eager") if args.variant == "inside" else optimizer.step
if args.variant in ("step", "step-alone"):
    train_step = torch.compile(train_step, backend="eager")

for epoch in range(toy.EPOCHS):
    for index, (inputs, targets) in enumerate(toy.sharded(args)):
        if args.variant == "in-place" and (epoch, index) == (1, 3):  # a new shape, long after warm-up
            inputs, targets = inputs[:3], targets[:3]
        if args.variant == "step-alone":  # enough work to be seen
            inputs, targets = inputs.repeat(500, 1), targets.repeat(500, 1)
        loss = train_step(inputs, targets)
        toy.log(args, loss=loss.item())
        counts = {"graphs": counters["stats"]["unique_graphs"], "breaks": counters["graph_break"].total()}
        Path(args.log, f"compiler-{dist.get_rank()}.json").write_text(json.dumps(counts))
