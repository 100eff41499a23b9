"""A simulated GPU behind the tracer's CUDA interface. It tests the tracer's logic, and nothing of CUDA itself.

Streams are queues on the host's clock: work ends so long after the stream is free, and an event completes when the
stream reaches it.
"""

import os
import time
from contextlib import nullcontext

import torch

from stallscope.tracer.cuda.api import Allocator, Usage
from stallscope.tracer.cuda.probe import CudaProbe
from stallscope.tracer.probes.methods import replace_method
from stallscope.tracer.recording import session

MIB = 2**20


class Stream:
    def __init__(self):
        self.free_at = 0

    def launch(self, ms):
        self.free_at = max(self.free_at, time.perf_counter_ns()) + int(ms * 1e6)

    def wait(self):
        time.sleep(max(0, self.free_at - time.perf_counter_ns()) / 1e9)


class Event:
    def __init__(self, gpu):
        self.gpu, self.at = gpu, None

    def record(self, stream):
        if self.gpu.broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        self.gpu.require_context()
        self.at = max(stream.free_at, time.perf_counter_ns())

    def query(self):
        assert not self.gpu.capture, "an event was queried during graph capture"
        return time.perf_counter_ns() >= self.at

    def elapsed_time(self, other):
        assert self.query() and other.query(), "an event was read before it had completed"
        return (other.at - self.at) / 1e6


class Gpu:
    device_type = "meta"

    def __init__(self):
        self.current = self.default = Stream()
        self.open, self.tensors_on, self.driver_allocations = [], None, 0
        self.broken = self.capture = False
        self.driver_calls, self.context_calls = [(self, "init")], [(self, "set_device")]
        self.sync_calls = {"device": (self, "synchronize")}

    def attach(self):
        def copying(to):
            def copy(tensor, *args, **kwargs):
                if args == ("meta",):
                    self.current.launch(tensor.nbytes / 1e5)  # 100 MB/s
                return to(tensor, *args, **kwargs)

            return copy

        replace_method("to", copying)
        CudaProbe(session.current, self).install()
        return self

    # What a script does.
    def init(self):
        time.sleep(0.03)

    def set_device(self, index):
        time.sleep(0.05)
        self.open.append(index)

    def synchronize(self):
        self.default.wait()

    def require_context(self):
        assert self.open and not self.capture, "an event was recorded with no context, or during graph capture"

    # The tracer's interface.
    def contexts(self):
        return sorted(self.open)

    def describe(self, index):
        return {"name": "Stand-in", "uuid": f"GPU-{index}", "memory_bytes": 16_000 * MIB}

    def allocator(self, index):
        held = 1000 * MIB * (index == self.tensors_on)
        return Allocator(held, held, held, self.driver_allocations, 0)

    def pinned_bytes(self):
        return 64 * MIB

    def usage(self):
        held = {index: 400 * MIB + self.allocator(index).reserved_bytes for index in self.open}
        return {f"GPU-{index}": Usage(size, {os.getpid(): size}) for index, size in held.items()}

    def tunes_kernels(self):
        return False

    def new_event(self):
        return Event(self)

    def on(self, index):
        return nullcontext()

    def stream(self, index):
        return self.current

    def capturing(self):
        return self.capture

    def holds(self, tensor):
        return getattr(tensor, "on_gpu", False)

    def is_pinned(self, tensor):
        return getattr(tensor, "pinned", False)


def on_gpu(value):
    tensor = torch.tensor(value)
    tensor.on_gpu = True
    return tensor
