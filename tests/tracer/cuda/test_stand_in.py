"""The live CUDA logic in a real traced process, with a simulated GPU behind the tracer's one interface to CUDA."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from pytest import approx

from tests.tracer.cuda.tracing import Traced

SCENARIOS = ("hidden", "starved", "faults", "broken", "context_only")

pytestmark = pytest.mark.alone


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    with ThreadPoolExecutor(2) as pool:
        traced = pool.map(lambda name: Traced(folder / name, "simulated.py", name), SCENARIOS)
        return dict(zip(SCENARIOS, traced, strict=True))


def test_a_loader_wait_costs_nothing_while_the_gpu_has_work(runs):
    run = runs["hidden"]
    assert (run.report["steps"], run.record["timeline"], run.report["verdict"]["cause"]) == (7, "device", "compute")
    measured = run.steps[~run.steps.warmup].median(numeric_only=True)
    assert [measured.data_ns, measured.forward_ns, measured.backward_ns] == [0, 20e6, 40e6]
    assert run.budget["cuda_context"] is None


def test_validation_is_set_aside_by_its_time_on_the_gpu(runs):
    assert runs["hidden"].steps.validation_ns.sum() == approx(100e6, rel=0.25)


def test_a_copy_on_its_own_stream_is_seen_to_overlap(runs):
    run = runs["hidden"]
    copies = run.gpu["copies"]["h2d_pinned"]
    assert (copies["count"], copies["bytes"], copies["non_blocking"], run.budget["h2d"]) == (1, 400_000, 1, 0)
    assert copies["hidden_ms"] > 0.8 * copies["time_ms"]
    assert not run.findings & {"exposed_copies", "pageable_non_blocking", "host_syncs", "stray_contexts"}


def test_only_the_part_of_a_wait_that_outlasts_the_gpus_work_is_charged(runs):
    run = runs["starved"]
    assert run.report["verdict"]["cause"] == "input_other"
    assert 30e6 < run.steps[~run.steps.warmup].data_ns.min() < 80e6  # the host waits 100 ms, the GPU has 64 of work
    assert run.budget["h2d"] >= 4


def test_start_up_has_its_parts(runs):
    parts = runs["hidden"].report["cuda_startup_ms"]
    assert parts["driver"] >= 30 and parts["context"] >= 50 and parts["module_loading"] >= 150
    assert runs["hidden"].report["startup_ms"]["cuda_context"] == approx(sum(filter(None, parts.values())))


def test_each_fault_is_found_and_counted(runs):
    run = runs["faults"]
    assert run.findings >= {"stray_contexts", "pageable_non_blocking", "host_syncs", "driver_allocations"}
    assert {kind: tally["count"] for kind, tally in run.gpu["syncs"].items()} == {"device": 1, "read_back": 10}
    assert run.gpu["syncs_after_copy"] > 0
    assert run.gpu["allocations"] == {"count": 3, "time_ms": None}
    assert run.gpu["stray_contexts"] == [{"rank": 0, "index": 0, "bytes": 400 * 2**20}]
    assert run.record["unsupported"] == []  # the stand-in raises if it is touched during its graph capture


def test_waiting_for_work_that_the_loop_itself_launched_is_compute(runs):
    measured = runs["faults"].steps[~runs["faults"].steps.warmup].median(numeric_only=True)
    assert measured.forward_ns > 100e6 > 2 * (measured.host_ns + measured.blocked_ns)


def test_a_failing_probe_lets_training_go_on_and_gives_no_verdict(runs):
    run = runs["broken"]
    assert (len(run.steps), run.record["timeline"], run.budget["h2d"]) == (12, "host", None)
    assert run.report["verdict"]["cause"] is None
    assert "illegal memory access" in run.report["verdict"]["summary"]


def test_a_context_costs_memory_even_when_every_tensor_is_on_the_cpu(runs):
    run = runs["context_only"]
    assert (run.record["timeline"], run.report["memory"]["gpu_context_bytes"]) == ("host", 400 * 2**20)
    assert "context_memory" in run.findings


def test_watched_tensor_methods_leave_lazy_modules_subclasses_and_the_compiler_working(tmp_path):
    run = Traced(tmp_path / "run", "unchanged_torch.py", options=())
    assert (len(run.steps), run.record["notes"], run.record["unsupported"]) == (3, [], [])
