"""A DDP job on the CPU that profiles itself, as a user would. Rank 1's dataset sleeps. Usage: OUT_FOLDER."""

import os
import sys
import time

import torch
import torch.distributed as dist


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        time.sleep(0.15 * rank)
        return torch.ones(64)


out = sys.argv[1]
torch.set_num_threads(1)
rank = int(os.fork() == 0)  # two ranks for the price of one import
dist.init_process_group("gloo", f"file://{out}/.rendezvous", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 1))
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with torch.profiler.profile(
    schedule=torch.profiler.schedule(wait=0, warmup=2, active=4),
    on_trace_ready=torch.profiler.tensorboard_trace_handler(out, f"rank{rank}", use_gzip=bool(rank)),
    record_shapes=True,
) as profiler:
    for batch in torch.utils.data.DataLoader(Samples()):
        loss = model(batch.repeat(4, 1)).mean()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach())
        profiler.step()
dist.barrier()
os._exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
