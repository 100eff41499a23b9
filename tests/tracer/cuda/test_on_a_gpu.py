"""The live path and the probes on a real GPU: `pytest -m gpu`. They need one GPU that nothing else is using."""

import pytest
import torch

from stallscope.workloads.hardware.__main__ import run_probe
from tests.tracer.cuda.tracing import Traced

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU")]
WIDE = ("--width", "4096")  # 64 MiB a batch, and enough compute for the host to run ahead


@pytest.fixture
def trace(tmp_path):
    def trace(*args, options=(), ranks=None):
        run = Traced(
            tmp_path / "run", "plain_ddp.py", *args, options=("--steps", "25", "--warmup", "5", *options), ranks=ranks
        )
        assert run.record["unsupported"] == []
        assert not [note for note in run.record["notes"] if "probe failed" in note]
        return run

    return trace


def test_a_job_is_timed_on_the_gpu_with_its_start_and_its_context(trace):
    run = trace(*WIDE, "--pin", ranks=1)
    assert (run.record["timeline"], run.report["steps"], run.record["backend"]) == ("device", 20, "nccl")
    assert abs(run.budget["unexplained"]) < 0.05 * run.report["step_ms"]
    assert run.report["cuda_startup_ms"]["driver"] > 0 and run.report["cuda_startup_ms"]["context"] > 10
    assert 50e6 < run.gpu["context_bytes"] < 4e9
    assert run.gpu["pinned_bytes"] >= 2**26
    assert (run.gpu["stray_contexts"], run.gpu["sync_count"]) == ([], 0)
    copies = run.gpu["copies"]["h2d_pinned"]
    assert (copies["count"], copies["bytes"]) == (1, 2**26)
    assert 0.5 < copies["gb_per_s"] < 1000


def test_events_agree_with_the_profiler(trace):
    run = trace(*WIDE, "--pin", options=["--profile"])
    assert run.budget["compute"] == pytest.approx(run.report["profile"]["budget_ms"]["compute"], rel=0.25)
    assert run.report["profile"]["gpu"]["kernels"]["count"] > 8


def test_a_slow_dataset_starves_the_gpu(trace):
    assert trace("--sleep-ms", "50").report["verdict"]["cause"] == "input_other"


def test_syncs_pageable_copies_and_driver_allocations_are_found(trace):
    run = trace(*WIDE, "--read-back", "--empty-cache")
    assert run.findings >= {"host_syncs", "pageable_non_blocking", "driver_allocations"}
    assert run.gpu["syncs"]["read_back"]["count"] == 10


def test_capturing_a_graph_still_works(trace):
    assert trace("--graph").report["steps"] == 20


def test_the_tracer_creates_no_context_of_its_own(trace):
    run = trace("--cpu")
    assert (run.gpu, run.record["timeline"], run.report["cuda_startup_ms"]["context"]) == (None, "host", None)


def test_a_context_takes_time_and_memory_and_gives_the_memory_back():
    result = run_probe("cuda_context")
    assert result["lazy"]["bare"]["context_ms"] > 1 and result["lazy"]["bare"]["memory_returned"]
    assert result["eager"]["torch"]["context_bytes"] > result["lazy"]["torch"]["context_bytes"]


def test_copies_are_timed_for_every_kind_of_memory():
    rates = {
        (row["memory"], row["bytes"]): row["gb_per_s"] for row in run_probe("copy_bandwidth", "--managed")["copies"]
    }
    assert rates["pinned", 2**24] > rates["pinned", 2**12]
    assert rates["pageable", 2**24] > 0.1 and rates["managed", 2**24] > 0.01


def test_a_pinned_copy_hides_only_on_its_own_stream():
    hidden = {(case["memory"], case["stream"]): case["hidden_fraction"] for case in run_probe("copy_overlap")["cases"]}
    assert hidden["pinned", "own"] > 0.5 > hidden["pinned", "compute"]
