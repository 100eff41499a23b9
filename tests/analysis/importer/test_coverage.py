"""Traces that lack something, or hold something unknown, say so and give no verdict that rests on it."""

import json

import pytest

from stallscope.analysis.importer.roles import Role, role_of
from stallscope.cli.report import report
from tests.support.profiler_traces import ALL_REDUCE, Imported, Trace, training

DEEP_EP = "void deep_ep::internode::dispatch<false, 8, true, 8>(int4*, float*)"


@pytest.fixture
def load(tmp_path, capsys):
    """Imports traces, and adds the report's first trial as `result` and its text as `text`."""

    def load(*traces):
        run = Imported([trace.save(tmp_path / f"{n}.json") for n, trace in enumerate(traces)], tmp_path / "run")
        for suffix in ("json", "txt", "html"):
            report(run.path, output=tmp_path / f"report.{suffix}")
        (run.result,) = json.loads((tmp_path / "report.json").read_text())["trials"]
        run.text = " ".join((tmp_path / "report.txt").read_text().split())
        return run

    return load


def renamed(trace, kernel):
    trace.events = [event | {"name": kernel} if event["name"] == ALL_REDUCE else event for event in trace.events]
    return trace


def on_the_host(steps=4):
    trace = Trace()
    for step in range(steps):
        trace.note(f"ProfilerStep#{step}", 100 * step, 100).add("cpu_op", "aten::mm", 100 * step, 100)
    return trace


@pytest.mark.parametrize(
    ("category", "pid"), [("mtia_ccp_events", 100), ("npu_core", 0), (None, 0), ("xpu_runtime", 100)]
)
def test_an_unknown_accelerator_is_not_called_compute(load, category, pid):
    trace = on_the_host()
    for start in range(0, 400, 10):
        trace.add(category, "work", start, 5, pid)
    run = load(trace)
    assert (run.result["verdict"]["cause"], run.result["step_ms"]) == (None, 100)
    assert run.result["budget_ms"]["compute"] is None
    assert "40 events" in run.result["verdict"]["summary"]


def test_unknown_events_on_the_host_are_only_noted(load):
    run = load(on_the_host().add("my_logger", "flush", 5, 1))
    assert run.result["verdict"]["cause"] == "compute"
    assert "my_logger" in run.text


def test_deep_eps_kernels_are_collectives(load):
    run = load(*(renamed(training(Trace(rank, 2), loading=5), DEEP_EP) for rank in range(2)))
    assert (run.result["verdict"]["cause"], run.result["budget_ms"]["network"]) == ("network", 62)
    assert set(run.collectives.kind) == {"all_to_all"}


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("void dpsk::ep::internode::cached_notify<false>(int)", Role.COLLECTIVE),
        ("void deep_ep::internode_ll::combine<8, 7168>(void*)", Role.COLLECTIVE),
        ("void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 8>(Params)", Role.COLLECTIVE),
        ("nvshmemi_proxy_rma_entrypoint(void*)", Role.COLLECTIVE),
        ("deep_ep::layout::get_dispatch_layout<256>(long)", Role.KERNEL),
        ("void flash_fwd_mla_combine_kernel<512>(Params)", Role.KERNEL),
        ("triton_poi_fused_all_reduce_div_0", Role.KERNEL),
        ("void at::native::reduce_kernel<512, AllReduceOp>(Op)", Role.KERNEL),
    ],
)
def test_a_kernel_is_a_collective_by_its_own_name(name, role):
    assert role_of("kernel", name) is role


def test_ranks_whose_communication_is_not_recognised_have_none_measured(load):
    run = load(*(renamed(training(Trace(rank, 2), loading=5), "exchange_kernel") for rank in range(2)))
    assert (run.result["verdict"]["cause"], run.result["budget_ms"]["network"]) == (None, None)
    assert run.result["gpu"]["activity_ms"].get("exposed_communication") is None
    assert "0.00 ms of collectives" not in run.text


@pytest.mark.parametrize("lost", [{"kernel", "gpu_memcpy"}, {"kernel", "gpu_memcpy", "cuda_runtime"}])
def test_a_trace_that_lost_its_later_gpu_events_does_not_blame_the_host(load, lost):
    trace = training(Trace(), loading=5)
    half = len(trace.events) // 2
    trace.events[half:] = [event for event in trace.events[half:] if event["cat"] not in lost]
    run = load(trace)
    assert run.result["verdict"]["cause"] is None and "lost events" in run.result["verdict"]["summary"]
    assert run.mean_ms("host") < 1


def test_one_short_lost_kernel_leaves_the_verdict(load):
    trace = training(Trace(), loading=60).call("cudaLaunchKernel", 61.15)
    assert load(trace).result["verdict"]["cause"] == "input_other"


@pytest.mark.parametrize("duration", [None, -1])
@pytest.mark.parametrize("step", [1, 3])
def test_a_step_without_a_duration_is_kept(load, step, duration):
    trace = training(Trace())
    next(event for event in trace.events if event["name"] == f"ProfilerStep#{step}")["dur"] = duration
    run = load(trace)
    assert list(run.steps.step_ns) == [100_000_000] * 4
    assert "no duration" in run.text


def test_waits_for_data_without_durations_are_not_blamed_on_the_host(load):
    trace = training(Trace(), loading=60)
    trace.events = [event | {"dur": None} if "DataLoader" in event["name"] else event for event in trace.events]
    assert load(trace).result["verdict"]["cause"] is None
