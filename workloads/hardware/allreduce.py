"""Measure all-reduce latency and bus bandwidth, and print the result as JSON.

Under torchrun it measures all the ranks together. With --meet it measures pairs, one after another, a line for each.
"""

import argparse
import json
import os
import statistics
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

LONG_ENOUGH_S = 0.1
MOST_BYTES = 64 << 20


def timed(tensor: torch.Tensor, repeats: int) -> list[float]:
    """The seconds that each all-reduce took on the rank that waited least."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        dist.all_reduce(tensor)
        if tensor.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    shortest = torch.tensor(times, device=tensor.device)
    dist.all_reduce(shortest, dist.ReduceOp.MIN)
    return shortest.tolist()


def measure(backend: str) -> dict[str, Any]:
    device = torch.device("cuda", torch.cuda.current_device()) if backend == "nccl" else torch.device("cpu")
    ranks = dist.get_world_size()
    latency_s = statistics.median(timed(torch.zeros(1, device=device), 21))
    size_bytes = 256 << 10
    while size_bytes < MOST_BYTES and min(timed(torch.zeros(size_bytes // 4, device=device), 2)) < LONG_ENOUGH_S:
        size_bytes *= 4
    seconds = statistics.median(timed(torch.zeros(size_bytes // 4, device=device), 3))
    if backend == "gloo":
        time.sleep(0.2)  # gloo can hang when it is torn down right after its last collective
    dist.destroy_process_group()
    bus_bits_per_s = 8 * size_bytes / seconds * 2 * (ranks - 1) / ranks
    return {"backend": backend, "latency_ms": 1000 * latency_s, "bits_per_s": bus_bits_per_s, "size_bytes": size_bytes}


def meet(backend: str, rank: str, address: str, port: str, interface: str, patience: timedelta) -> dict[str, Any]:
    os.environ["GLOO_SOCKET_IFNAME"] = interface  # NCCL chooses its own, as it does for a job
    try:
        store = dist.TCPStore(address, int(port), 2, rank == "0", patience)
        dist.init_process_group(backend, store=store, rank=int(rank), world_size=2, timeout=patience)
        return measure(backend)
    except RuntimeError as error:
        if dist.is_initialized():
            dist.destroy_process_group()
        return {"backend": backend, "error": str(error).strip().splitlines()[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="nccl" if torch.cuda.device_count() else "gloo")
    parser.add_argument("--meet", nargs=4, action="append", metavar=("RANK", "ADDRESS", "PORT", "INTERFACE"))
    parser.add_argument("--patience", type=float, default=15, help="seconds to wait for the other of a pair")
    args = parser.parse_args()
    if not args.meet and "RANK" not in os.environ:
        parser.error("start this under torchrun, or give --meet")
    if args.backend == "nccl":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    for rank, address, port, interface in args.meet or []:
        print(
            json.dumps(meet(args.backend, rank, address, port, interface, timedelta(seconds=args.patience))), flush=True
        )
    if not args.meet:
        dist.init_process_group(args.backend)
        result = measure(args.backend)
        if os.environ["RANK"] == "0":
            print(json.dumps(result))


if __name__ == "__main__":
    main()
