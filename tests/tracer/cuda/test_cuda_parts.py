"""Parts of the CUDA code that need no process of their own, and what they assume about torch and NVML."""

import inspect
import json
import os
import re
from types import SimpleNamespace

import pynvml
import pytest
import torch

from stallscope.analysis.report.build import build_report
from stallscope.schema.tables import BATCHES
from stallscope.store.parquet import write_table
from stallscope.tracer.cuda.api import Allocator, Cuda, Usage, has_binary
from stallscope.tracer.cuda.contexts import Contexts
from stallscope.workloads.hardware import copy_bandwidth, copy_overlap
from stallscope.workloads.hardware.__main__ import run_all
from tests.support.profiler_traces import Imported, Trace, training

no_gpu = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="there is a GPU")


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (Usage(5, {}), Usage(1405, {os.getpid(): 1300}), 300),
        (Usage(5, {}), Usage(1405, {99_999_999: 1300}), 400),  # in a container: the whole GPU's change
        (Usage(5, {}), Usage(2805, {99_999_998: 1400, 99_999_999: 1400}), None),
        (Usage(900, {99_999_998: 900}), Usage(1405, {99_999_999: None}), None),
    ],
)
def test_context_memory_is_given_only_where_it_can_be_told_from_other_processes(before, after, expected):
    gpu = SimpleNamespace(contexts=list, usage=lambda: {"GPU-a": before}, describe=lambda index: {"uuid": "GPU-a"})
    contexts = Contexts(gpu)
    contexts.note_usage_before()
    gpu.contexts, gpu.usage, gpu.allocator = (
        lambda: [0],
        lambda: {"GPU-a": after},
        lambda _: Allocator(9, 1000, 0),
    )
    assert contexts.survey(0).get("context_bytes") == expected


def test_a_gpu_is_stray_when_training_allocates_nothing_there_whatever_it_holds():
    checkpoint, replica = Allocator(9000, 0, 0, 9000), Allocator(0, 0, 0, 0)
    held = [checkpoint, Allocator(1000, 0, 0, 1000), replica]
    gpu = SimpleNamespace(
        contexts=lambda: [0, 1, 2], usage=dict, describe=lambda index: {"uuid": index}, allocator=held.__getitem__
    )
    contexts = Contexts(gpu)
    contexts.note_training_begins()
    held[1:] = Allocator(3000, 0, 0, 8000), replica._replace(ever_allocated_bytes=5000)
    record = contexts.survey(contexts.own_gpu())
    assert (record["index"], record["gpus_used"], record["stray_contexts"]) == (1, 2, [{"index": 0, "bytes": None}])


def test_a_binary_runs_on_later_gpus_of_its_own_major_version():
    built_for = ["sm_80", "sm_90a", "sm_100", "compute_100"]
    assert [has_binary(built_for, *gpu) for gpu in ((8, 9), (9, 0), (10, 3), (12, 0), (7, 5))] == [True] * 3 + [
        False
    ] * 2


def test_torch_still_reaches_cuda_through_the_private_names_that_are_wrapped():
    api = inspect.getsource(Cuda)
    callers = (torch.cuda.is_available, torch.cuda._lazy_init, torch.cuda.set_device, torch.cuda.synchronize)
    callers += (torch.accelerator.set_device_index, torch.accelerator.synchronize, torch.cuda.empty_cache)
    callers += (torch.accelerator.empty_cache,)
    for caller in callers:
        assert any(f'"{name}"' in api for name in re.findall(r"torch\._C\.(\w+)\(", inspect.getsource(caller))), caller
    assert "event.wait(self)" in inspect.getsource(torch.cuda.Stream.wait_event)
    from torch._dynamo import trace_rules, utils

    assert "torch._C._cuda_hasPrimaryContext" in trace_rules.torch_c_binding_in_graph_functions
    assert isinstance(utils.counters, dict)


def test_the_statistics_that_are_read_are_documented():
    assert all(
        key in torch.cuda.memory_stats.__doc__ for key in ("num_device_alloc", "num_device_free", "num_alloc_retries")
    )
    pinned = ("allocated_bytes", "num_host_alloc", "num_host_free", "host_alloc_time", "host_free_time", "microseconds")
    assert all(key in torch.cuda.host_memory_stats.__doc__ for key in pinned)


def test_nvml_is_read_by_uuid_and_a_gpu_that_it_refuses_is_left_out(monkeypatch):
    def processes(handle):
        if handle:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        listed = (pynvml.c_nvmlProcessInfo_t(pid=pid, usedGpuMemory=size) for pid, size in ((7, 300), (8, 0)))
        return list(map(pynvml.nvmlStructToFriendlyObject, listed))

    for name, answer in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetUUID": "GPU-{}".format,
        "nvmlDeviceGetMemoryInfo": lambda handle: pynvml.c_nvmlMemory_t(used=310),
        "nvmlDeviceGetComputeRunningProcesses": processes,
    }.items():
        monkeypatch.setattr(pynvml, name, answer)  # which fails for a name that NVML's bindings lack
    assert Cuda().usage() == {"GPU-0": Usage(310, {7: 300})}


@no_gpu
def test_without_a_gpu_the_probes_say_so():
    assert all(
        "skipped" in result for result in (*run_all().values(), copy_bandwidth.probe(0, True), copy_overlap.probe(0))
    )
    assert (Cuda().contexts(), Cuda().usage()) == ([], {})


def test_overlap_is_the_share_of_the_shorter_task_that_vanished():
    assert [copy_overlap.hidden_fraction(10, 4, together) for together in (10, 12, 14, 15)] == [1, 0.5, 0, 0]


@pytest.mark.parametrize(
    ("facts", "kinds"),
    [
        ({"uuid": "GPU-a"}, {"shared_gpu"}),
        ({"other_processes": 1}, {"shared_gpu"}),
        ({"worker_contexts": [{"index": None, "bytes": None}]}, {"worker_contexts"}),
        ({"compiled_for_gpu": False}, {"slow_cuda_start"}),
        ({"context_bytes": 667_000_000, "module_loading": "EAGER"}, {"context_memory"}),
        ({"context_bytes": 287_000_000, "transports": ["NET/IB/GDRDMA"], "pinned_bytes": 10**8}, set()),
        ({"transports": ["NET/Socket"]}, {"nccl_over_tcp"}),
        (
            {"loaders": [{"trains": True, "pin_memory": True, "num_workers": 16, "prefetch_factor": 4}]},
            {"pinned_memory"},
        ),
        ({"loaders": [{"trains": True, "pin_memory": True, "num_workers": 2, "prefetch_factor": 2}]}, set()),
    ],
)
def test_what_a_rank_records_about_its_gpu_becomes_a_finding(tmp_path, facts, kinds):
    files = [training(Trace(rank, 2), loading=1).save(tmp_path / f"{rank}.json") for rank in range(2)]
    trial = Imported(files, tmp_path / "run").path / "trials/c00-r0"

    def found():
        return {finding["kind"] for finding in build_report(tmp_path / "run")["trials"][0]["findings"]}

    usual = found()
    for rank, path in enumerate(sorted(trial.glob("ranks/*"))):
        record = json.loads(path.read_text()) | {"host": "a", "loaders": facts.get("loaders", [])}
        path.write_text(json.dumps(record | {"gpu": record["gpu"] | facts}))
        batch = {column.name: [0] for column in BATCHES} | {
            "rank": [rank],
            "first": [False],
            "batch_bytes": [200_000_000],
        }
        write_table(trial / "batches" / f"{path.stem}.parquet", "batches", batch)
    (trial / "machines").mkdir()
    (trial / "machines/host-a.json").write_text(json.dumps({"host": "a", "memory_bytes": 64 * 10**9}))
    assert found() - usual == kinds
