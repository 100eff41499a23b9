"""An ordinary DDP job, on the GPU if there is one. Flags add one fault each."""

import argparse
import os
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--sleep-ms", type=float, default=0, help="in the dataset, for each batch")
parser.add_argument("--width", type=int, default=32)
for flag in ("--pin", "--read-back", "--empty-cache", "--cpu", "--graph"):
    parser.add_argument(flag, action="store_true")
args = parser.parse_args()
on_gpu = torch.cuda.is_available() and not args.cpu
device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
rows = torch.ones(args.width, args.width)


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(args.sleep_ms / 1000)
            yield rows


model = torch.nn.Sequential(*(torch.nn.LazyLinear(args.width) for _ in range(4))).to(device)
model(rows.to(device))
if "RANK" in os.environ:
    dist.init_process_group("nccl" if on_gpu else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
for step, batch in enumerate(torch.utils.data.DataLoader(Batches(), batch_size=None, pin_memory=args.pin)):
    batch = batch.to(device, non_blocking=True)
    if args.graph and step == 3:
        with torch.no_grad(), torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(batch)
    loss = model(batch).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    for _ in range(10 * args.read_back):
        loss.item()
    if args.empty_cache:
        torch.cuda.empty_cache()
