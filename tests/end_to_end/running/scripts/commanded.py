"""Like nanoGPT, it joins a process group only if RANK is set. Alone it needs no torch."""

import argparse
import os
import time
from pathlib import Path

import stallscope

parser = argparse.ArgumentParser()
parser.add_argument("--sleep", type=float, default=0.01)
parser.add_argument("--fail", action="store_true")
args = parser.parse_args()
if distributed := "RANK" in os.environ:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
Path("checkpoint.txt").write_text("overwritten")
for step in range(10**6):
    time.sleep(args.sleep)
    if distributed:
        dist.all_reduce(torch.ones(1))
    stallscope.step()
    if args.fail and step == 3:
        raise ValueError("a bad batch")
