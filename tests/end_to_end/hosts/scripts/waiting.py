"""A job whose loader has no workers, and waits for a remote store."""

import time

import torch
import torch.distributed as dist


class Remote(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.03)
        return torch.ones(8)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
for batch in torch.utils.data.DataLoader(Remote(), 2):
    model(batch).sum().backward()
    optimizer.step()
