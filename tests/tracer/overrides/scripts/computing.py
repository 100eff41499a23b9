"""Trains for a few steps, and writes what it saw of its own precision, graphs, optimizer and garbage collection."""

import copy
import gc
import json
import os
import pickle
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

scene, folder = sys.argv[1], Path(sys.argv[2])
seen = {"inside": [], "outputs": [], "collected_in": []}
graphs, step = [], 0


def backend(graph, inputs):
    """Stands in for Inductor, which takes half a minute."""
    graphs.append(graph)
    return graph.forward


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, inputs):
        hidden = self.first(inputs)
        return {"scores": self.last(hidden), "inside": str(hidden.dtype)}


def collecting(phase, info):
    if phase == "start" and step > 0:
        seen["collected_in"].append(step)


torch.compiler.set_stance(force_backend=backend)
dist.init_process_group("gloo")
net = Net()
model = nn.parallel.DistributedDataParallel(net)
head = nn.Sequential(nn.Linear(2, 2))  # a second model, all of whose code is torch's
own = scene == "own"
optimizer = torch.optim.RMSprop(net.parameters()) if own else torch.optim.AdamW(net.parameters(), foreach=True)
if own:
    gc.disable()
gc.callbacks.append(collecting)
for step in range(8):  # noqa: B007
    with torch.autocast("cpu", enabled=own):
        outputs = model(torch.ones(3, 4))
    seen["inside"].append(outputs["inside"])
    seen["outputs"].append(str(outputs["scores"].dtype))
    head(outputs["scores"].float()).sum().backward()
    optimizer.step()
    garbage = [[] for _ in range(5000)]
gc.callbacks.remove(collecting)
pickle.dumps(net)
twin = copy.deepcopy(net)
nn.init.zeros_(twin.last.weight), nn.init.zeros_(twin.last.bias)
seen |= {"graphs": len(graphs), "fused": optimizer.param_groups[0].get("fused")}
seen["copy_is_its_own"] = not twin(torch.ones(1, 4))["scores"].any().item()
(folder / f"seen-{os.environ['RANK']}.json").write_text(json.dumps(seen))
time.sleep(0.2)
