"""`job.py PRODUCTS`: a DDP step whose cost is nearly all in that many matrix products."""

import sys

import torch
import torch.distributed as dist


class Model(torch.nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        for _ in range(int(sys.argv[-1])):
            inputs.mm(inputs)
        return super().forward(inputs)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(Model(128, 4))
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
inputs = torch.ones(128, 128)
while True:
    optimizer.zero_grad()
    model(inputs).sum().backward()
    optimizer.step()
