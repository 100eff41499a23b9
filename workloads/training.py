"""The options and the training loop that the workloads share."""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def options(description: str | None, *, batch_size: int, samples: int, lr: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="the data set; without it one is generated under ~/.cache/stallscope")
    add("--generate", action="store_true", help="generate a data set in --data, if that is missing or empty")
    add("--samples", type=positive, default=samples, help="size of a generated data set")
    add("--batch-size", type=positive, default=batch_size, help="samples per step in each process")
    add("--workers", type=int, default=0, help="loader workers for each process")
    add("--epochs", type=int, default=20, help="passes over the data")
    add("--max-steps", type=positive, help="end after this many steps")
    add("--lr", type=float, default=lr, help="learning rate")
    add("--seed", type=int, default=0, help="seed of the weights, the order of samples and augmentation")
    add("--log-every", type=positive, default=20, help="steps between two printed losses")
    add("--parallel", choices=["ddp", "dp"], default="ddp", help="dp is DataParallel, in one process")
    add("--devices", type=positive, help="GPUs that --parallel dp uses; all visible ones if not given")
    return parser


def start(args: argparse.Namespace) -> torch.device:
    """Choose this process's device, and join the other ranks where torchrun started it."""
    if args.parallel == "dp" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise SystemExit("--parallel dp drives all GPUs from one process. Start one rank, or use --parallel ddp.")
    gpus = torch.cuda.device_count()
    if gpus and args.devices and args.devices > gpus:
        raise SystemExit(f"--devices is {args.devices}, but this process sees {gpus} GPUs.")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    if args.parallel == "ddp" and "RANK" in os.environ:
        own_gpu = gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # NCCL refuses two ranks on one GPU
        dist.init_process_group("nccl" if own_gpu else "gloo")
    torch.manual_seed(args.seed)
    return device


def parallelize(model: nn.Module, device: torch.device, args: argparse.Namespace) -> nn.Module:
    if args.parallel == "dp":
        return nn.DataParallel(model, device_ids=list(range(args.devices)) if args.devices else None)
    if dist.is_initialized():
        return DistributedDataParallel(model, device_ids=[device.index] if device.type == "cuda" else None)
    return model


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, dataset: Any, device: torch.device, args: argparse.Namespace
) -> None:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model = parallelize(model, device, args)
    sampler: DistributedSampler[Any] = DistributedSampler(dataset, ranks, rank, seed=args.seed)
    if len(sampler) < args.batch_size:
        raise SystemExit(
            f"each rank has {len(sampler)} samples, too few for --batch-size {args.batch_size}. "
            "Use a smaller batch or more data (--samples)."
        )
    on_gpu = device.type == "cuda"
    loader = DataLoader(
        dataset, args.batch_size, sampler=sampler, num_workers=args.workers, pin_memory=on_gpu, drop_last=True
    )
    step = 0
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            inputs, targets = inputs.to(device, non_blocking=True), targets.to(device, non_blocking=True)
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
            loss.backward()
            optimizer.step()
            step += 1
            if rank == 0 and (step % args.log_every == 0 or step in (1, args.max_steps)):
                print(f"epoch {epoch} step {step} loss {loss.item():.6f}", flush=True)
            if step == args.max_steps:
                return


def finish() -> None:
    if dist.is_initialized():
        if dist.get_backend() == "gloo":
            time.sleep(0.2)  # gloo can hang when it is torn down right after its last collective
        dist.destroy_process_group()
