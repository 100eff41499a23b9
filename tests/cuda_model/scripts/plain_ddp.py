import os

import torch
import torch.distributed as dist

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device), [device])
optimizer = torch.optim.SGD(model.parameters())
for batch in torch.utils.data.DataLoader(torch.zeros(4000, 8), 4, pin_memory=True, num_workers=1):
    optimizer.zero_grad()
    model(batch.to(device, non_blocking=True)).sum().backward()
    optimizer.step()
