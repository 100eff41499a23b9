"""The time and memory of creating a CUDA context, lazy against eager, and whether destroying it frees the memory.

Two things are measured under each CUDA_MODULE_LOADING, each in a child process: a bare context through the driver,
which can be destroyed, and torch's start, which loads torch's kernels. Memory is the change in the whole GPU's use,
so run this on an idle GPU.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

CHILD_TIMEOUT_S = 120
RETURNED_WITHIN_BYTES = 16 * 2**20


class Driver:
    """The CUDA driver's C interface. Every call returns a status, of which 0 is success."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")

    def call(self, name: str, *args: Any) -> float:
        """Returns how long the call took, in milliseconds."""
        start = time.perf_counter()
        if status := getattr(self.library, name)(*args):
            raise OSError(f"{name} failed with CUDA error {status}")
        return (time.perf_counter() - start) * 1e3

    def device(self, index: int) -> tuple[ctypes.c_int, str]:
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        self.call("cuDeviceGet", ctypes.byref(device), index)
        self.call("cuDeviceGetUuid", raw, device)
        return device, f"GPU-{uuid.UUID(bytes=raw.raw)}"


def memory_meter(gpu: str) -> Callable[[], int | None]:
    """A function that gives the GPU's growth in used memory since now. NVML needs no context."""
    try:
        import pynvml

        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu)
        before = pynvml.nvmlDeviceGetMemoryInfo(handle).used
    except Exception:  # no NVML, or a MIG slice, whose memory needs privilege
        return lambda: None
    return lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used - before


def bare_context(index: int, gpu: str) -> dict[str, Any]:
    used, driver, context = memory_meter(gpu), Driver(), ctypes.c_void_p()
    driver_ms = driver.call("cuInit", 0)
    device, _ = driver.device(index)
    before = used()
    context_ms = driver.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    held = used()
    destroy_ms = driver.call("cuDevicePrimaryCtxRelease_v2", device)  # the last release destroys it
    time.sleep(0.2)
    after = used()
    result: dict[str, Any] = {"driver_ms": driver_ms, "context_ms": context_ms, "destroy_ms": destroy_ms}
    if before is None or held is None or after is None:
        return result | dict.fromkeys(("context_bytes", "left_after_destroy_bytes", "memory_returned"))
    return result | {
        "context_bytes": held - before,
        "left_after_destroy_bytes": after - before,
        "memory_returned": after - before < RETURNED_WITHIN_BYTES,
    }


def torch_start(index: int, gpu: str) -> dict[str, Any]:
    used = memory_meter(gpu)
    import torch

    if not torch.backends.cuda.is_built():
        return {"skipped": "this torch was built without CUDA"}

    def timed(action: Callable[[], object]) -> float:
        start = time.perf_counter()
        action()
        return (time.perf_counter() - start) * 1e3

    def create_context() -> None:
        torch.cuda.set_device(index)
        torch.cuda.synchronize(index)

    def first_kernels() -> None:
        square = torch.ones(64, 64, device=torch.device("cuda", index))
        (square @ square).relu().sum().item()

    result: dict[str, Any] = {
        "driver_ms": timed(torch.cuda.init),
        "context_ms": timed(create_context),
        "first_kernels_ms": timed(first_kernels),
    }
    held = used()
    return result | {"context_bytes": None if held is None else held - torch.cuda.memory_reserved(index)}


STAGES = {"bare": bare_context, "torch": torch_start}


def in_child(stage: str, mode: str, index: int, gpu: str) -> dict[str, Any]:
    command = [sys.executable, __file__, "--device", str(index), "--stage", stage, gpu]
    environment = os.environ | {"CUDA_MODULE_LOADING": mode.upper()}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=CHILD_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return {"error": f"no result within {CHILD_TIMEOUT_S} s"}
    return {"error": done.stderr.strip()[-300:]} if done.returncode else json.loads(done.stdout.splitlines()[-1])


def probe(index: int) -> dict[str, Any]:
    try:
        driver = Driver()
    except OSError:
        return {"skipped": "there is no NVIDIA driver (libcuda.so.1)"}
    try:
        driver.call("cuInit", 0)
        _, gpu = driver.device(index)
    except OSError as error:
        return {"skipped": f"there is no usable GPU {index}: {error}"}
    modes = {mode: {stage: in_child(stage, mode, index, gpu) for stage in STAGES} for mode in ("lazy", "eager")}
    errors = [result["error"] for stages in modes.values() for result in stages.values() if "error" in result]
    return {"uuid": gpu, **modes, **({"error": errors[0]} if errors else {})}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=int, default=0, help="which of the visible GPUs (default 0)")
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stage:
        print(json.dumps(STAGES[args.stage[0]](args.device, args.stage[1])))
    else:
        print(json.dumps({"probe": "cuda_context", **probe(args.device)}))


if __name__ == "__main__":
    main()
