"""Copy bandwidth between the host and a GPU, by size, for pageable and pinned memory."""

import argparse
import ctypes
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

SIZES = (4 * 2**10, 64 * 2**10, 2**20, 16 * 2**20, 128 * 2**20)
MANAGED_BYTES = 16 * 2**20  # small: managed memory can swap, and stall the whole host
REPEATS = 9
CU_MEM_ATTACH_GLOBAL = 1


def median_seconds(copy: Callable[[], object], prepare: Callable[[], object] = lambda: None) -> float:
    """Until the copy has arrived, on the host's clock: for pageable memory the host's staging is part of the cost."""
    times = []
    for _ in range(REPEATS + 1):
        prepare()
        torch.cuda.synchronize()
        start = time.perf_counter()
        copy()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def row(memory: str, direction: str, size: int, seconds: float) -> dict[str, Any]:
    rate = size / seconds / 1e9
    return {"memory": memory, "direction": direction, "bytes": size, "time_ms": seconds * 1e3, "gb_per_s": rate}


def host_copies(size: int) -> list[dict[str, Any]]:
    on_gpu = torch.zeros(size, dtype=torch.uint8, device="cuda")
    rows = []
    for memory in ("pageable", "pinned"):
        on_host = torch.ones(size, dtype=torch.uint8, pin_memory=memory == "pinned")
        for direction, target, source in (("h2d", on_gpu, on_host), ("d2h", on_host, on_gpu)):
            rows.append(row(memory, direction, size, median_seconds(partial(target.copy_, source, non_blocking=True))))
    return rows


def managed_copy() -> dict[str, Any]:
    """The GPU reads managed pages that the host wrote last. torch cannot allocate them, so the driver does."""
    driver, size, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(MANAGED_BYTES), ctypes.c_uint64()
    on_gpu = torch.zeros(MANAGED_BYTES, dtype=torch.uint8, device="cuda")  # also makes torch's context current

    def call(name: str, *args: Any) -> None:
        if status := getattr(driver, name)(*args):
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    call("cuMemAllocManaged", ctypes.byref(pointer), size, CU_MEM_ATTACH_GLOBAL)
    try:
        seconds = median_seconds(
            lambda: call("cuMemcpy", ctypes.c_uint64(on_gpu.data_ptr()), pointer, size),
            prepare=lambda: ctypes.memset(pointer.value, 1, MANAGED_BYTES),
        )
    finally:
        call("cuMemFree_v2", pointer)
    return row("managed", "h2d", MANAGED_BYTES, seconds)


def probe(index: int, managed: bool) -> dict[str, Any]:
    if not torch.cuda.is_available() or not 0 <= index < torch.cuda.device_count():
        return {"skipped": f"torch sees no GPU {index}"}
    torch.cuda.set_device(index)
    free, _ = torch.cuda.mem_get_info()
    rows = [row for size in SIZES if size < free // 4 for row in host_copies(size)]
    return {"gpu": torch.cuda.get_device_name(), "copies": rows + ([managed_copy()] if managed else [])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=int, default=0, help="which of the visible GPUs (default 0)")
    parser.add_argument("--managed", action="store_true", help="also time 16 MiB of managed memory")
    args = parser.parse_args()
    print(json.dumps({"probe": "copy_bandwidth", **probe(args.device, args.managed)}))


if __name__ == "__main__":
    main()
