"""Writes small traces in the profiler's format, with times in milliseconds."""

import json

import pandas as pd

from stallscope.analysis.importer.run import import_traces

EPOCH_US = 1_700_000_000_000_000
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


class Trace:
    def __init__(self, rank=None, world_size=None, pid=100, start_ms=0):
        self.events, self.pid, self.start_ms, self.correlation = [], pid, start_ms, 10
        self.header = {"schemaVersion": 1, "deviceProperties": [{"id": 0, "name": "Test GPU"}]}
        if rank is not None:
            self.header["distributedInfo"] = {"backend": "nccl", "rank": rank, "world_size": world_size}

    def add(self, category, name, start, length, pid=None, tid=1, **args):
        ts = EPOCH_US + round((self.start_ms + start) * 1000)
        place = {"pid": self.pid if pid is None else pid, "tid": tid}
        self.events.append(
            {"ph": "X", "cat": category, "name": name, **place, "ts": ts, "dur": length * 1000, "args": args}
        )
        return self

    def note(self, name, start, length):
        return self.add("user_annotation", name, start, length)

    def call(self, name, start, length=0.01):
        self.correlation += 1
        return self.add("cuda_runtime", name, start, length, correlation=self.correlation)

    def kernel(self, launched, start, length, name="gemm", stream=7):
        self.call("cudaLaunchKernel", launched)
        return self.add("kernel", name, start, length, 0, stream, correlation=self.correlation)

    def copy(self, launched, start, length, what="HtoD (Pageable -> Device)", size=1_000_000, stream=7):
        self.call("cudaMemcpyAsync", launched)
        return self.add(
            "gpu_memcpy", f"Memcpy {what}", start, length, 0, stream, correlation=self.correlation, bytes=size
        )

    def text(self, **style):
        return json.dumps({**self.header, "traceEvents": self.events}, **style)

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.text())
        return path


def training(trace, steps=4, loading=20, markers=True, first=0):
    """Steps of 100 ms: `loading` of them in the loader, a copy of 2, compute of 30, and an all-reduce to the end."""
    for step in range(steps):
        start, loaded = 100 * step, 100 * step + loading
        if markers:
            trace.note(f"ProfilerStep#{first + step}", start, 100)
        trace.note("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", start, loading)
        trace.copy(loaded, loaded, 2).kernel(loaded + 0.1, loaded + 2, 10)
        trace.add("cpu_op", "autograd::engine::evaluate_function: MmBackward0", loaded + 1, 1, tid=2)
        trace.kernel(loaded + 1.1, loaded + 12, 20)
        trace.kernel(loaded + 1.2, loaded + 27, 72 - loading, ALL_REDUCE, stream=20)  # its first 5 ms are hidden
        trace.note("Optimizer.step#SGD.step", loaded + 3, 1).kernel(loaded + 3.5, start + 99, 1)
    return trace


class Imported:
    def __init__(self, paths, out):
        self.path, self.said = out, []
        self.launches = import_traces(paths, out, self.said.append)
        trial = out / "trials" / "c00-r0"
        self.trial = json.loads((trial / "trial.json").read_text())
        self.ranks = [json.loads(path.read_text()) for path in sorted(trial.glob("ranks/*.json"))]
        self.steps, self.collectives = (pd.read_parquet(trial / name) for name in ("steps", "collectives"))

    @property
    def gpu(self):
        return self.ranks[0]["gpu"]

    def mean_ms(self, *parts):
        return sum(self.steps[f"{part}_ns"].mean() for part in parts) / 1e6
