import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope.analysis.importer.spans import Spans
from stallscope.analysis.report.build import build_report
from stallscope.errors import InputError
from tests.support.profiler_traces import ALL_REDUCE, Imported, Trace, training

PARTS = ("step", "data", "h2d", "forward", "backward", "optimizer", "comm", "host")


@pytest.fixture
def load(tmp_path):
    def load(*traces):
        for index, trace in enumerate(traces):
            trace.save(tmp_path / "traces" / f"{index}.json")
        return Imported([tmp_path / "traces"], tmp_path / "run")

    return load


def trial_of(run):
    return build_report(run.path)["trials"][0]


def test_a_step_is_split_by_what_the_gpu_did(load):
    run = load(training(Trace()))
    assert [run.mean_ms(part) for part in PARTS] == [100, 20, 2, 10, 20, 1, 47, 0]
    assert list(run.collectives.exposed_ns) == [47_000_000] * 4
    assert run.gpu["name"] == "Test GPU"


def test_a_loader_costs_nothing_while_the_gpu_has_work(load):
    trace = Trace()
    for step in range(3):
        trace.note(f"ProfilerStep#{step}", 30 * step, 30).note("enumerate(DataLoader)#x.__next__", 30 * step, 25)
        trace.kernel(30 * step + 25, 25 + 50 * step, 50)
    assert list(load(trace).steps.data_ns) == [25_000_000, 0, 0]


def test_the_rank_with_the_slow_loader_is_blamed_and_not_the_network(load):
    trial = trial_of(load(*(training(Trace(rank, 3), loading=60 if rank == 1 else 5) for rank in range(3))))
    assert (trial["verdict"]["cause"], trial["verdict"]["rank"]) == ("input_other", 1)
    assert trial["budget_ms"]["network"] == pytest.approx(7)


def test_collectives_that_are_slow_on_every_rank_are_the_network(load):
    assert trial_of(load(*(training(Trace(rank, 2), loading=5) for rank in range(2))))["verdict"]["cause"] == "network"


def test_with_a_rank_missing_transfer_cannot_be_told_from_waiting(load):
    trial = trial_of(load(training(Trace(0, 2), loading=5)))
    assert trial["verdict"]["cause"] != "network"
    assert "waiting" in trial["verdict"]["summary"]


def test_without_markers_the_optimizer_gives_the_steps(load):
    run = load(training(Trace(), markers=False))
    assert len(run.steps) == 3  # the trace began 24 ms before the first optimizer ended: no whole step
    assert [run.mean_ms(part) for part in ("step", "comm")] == [100, 47]


def test_two_optimizers_in_a_row_end_one_step(load):
    trace = training(Trace(), markers=False)
    for step in range(4):
        trace.note("Optimizer.step#SGD.step", 100 * step + 25, 1)
    assert load(trace).mean_ms("step") == 100


def test_a_kernel_whose_launch_is_missing_stays_in_its_step(load):
    trace = training(Trace())
    lost = {
        event["args"]["correlation"]
        for event in trace.events[10:]
        if event["name"] == ALL_REDUCE or "Memcpy" in event["name"]
    }
    trace.events = [e for e in trace.events if not (e["cat"] == "cuda_runtime" and e["args"]["correlation"] in lost)]
    assert list(load(trace).steps.step_ns) == [100_000_000] * 4


def test_nccl_calls_without_kernels_leave_communication_unmeasured(load):
    trace = training(Trace(0, 2)).note("nccl:all_reduce", 21, 0.1)
    trace.events = [event for event in trace.events if event["name"] != ALL_REDUCE]
    run = load(trace)
    assert run.steps.comm_ns.isna().all()
    assert trial_of(run)["verdict"]["cause"] is None


def test_a_gpu_that_keeps_launched_work_waiting_is_not_blamed_on_the_host(load):
    run = load(Trace().note("ProfilerStep#1", 0, 100).kernel(5, 80, 20))
    assert run.mean_ms("host") == 5
    assert "lost events" in " ".join(run.ranks[0]["unsupported"])


def test_a_cold_start_with_no_steps_is_budgeted_as_start_up(load):
    trace = (
        Trace().call("cudaGetDeviceCount", 0, 100).call("cudaStreamIsCapturing", 100, 700).call("cudaMalloc", 800, 40)
    )
    trace.call("cudaLaunchKernel", 850, 150).add("kernel", "gemm", 1000, 1, 0, 7, correlation=trace.correlation)
    run = load(trace)
    startup = {part: time / 1e6 for part, time in run.ranks[0]["startup_ns"].items()}
    assert startup == {"driver": 100, "context": 700, "allocations": 40, "module_loading": 150, "setup": 11}
    trial = trial_of(run)
    assert (trial["steps"], trial["startup_ms"]["cuda_context"]) == (0, 990)


def test_an_allocation_costs_only_while_the_gpu_is_idle(load):
    run = load(Trace().note("ProfilerStep#1", 0, 50).kernel(0, 0, 20).call("cudaMalloc", 10, 30))
    assert run.mean_ms("cuda_context") == 20


def test_syncs_are_told_apart_by_what_they_follow(load):
    trace = Trace().note("ProfilerStep#1", 0, 50)
    trace.add("cpu_op", "aten::to", 1, 3).copy(1, 1, 2).call("cudaStreamSynchronize", 3)
    trace.add("cpu_op", "aten::to", 10, 1).copy(10, 10, 2).call("cudaStreamSynchronize", 11.5)
    trace.add("cpu_op", "aten::item", 20, 1).copy(20, 20, 0.01, "DtoH (Device -> Pageable)").call(
        "cudaStreamSynchronize", 20.5
    )
    gpu = load(trace).gpu
    assert {kind: tally["count"] for kind, tally in gpu["syncs"].items()} == {
        "blocking_copy": 1,
        "stream": 1,
        "read_back": 1,
    }
    assert (gpu["copies"]["h2d_pageable"]["non_blocking"], gpu["syncs_after_copy"]) == (1, 1)


def test_windows_of_one_process_join_and_other_launches_are_repeats(load):
    run = load(
        training(Trace(0, 1)), training(Trace(0, 1, start_ms=9000)), training(Trace(0, 1, pid=7, start_ms=50_000))
    )
    assert list(run.steps.step) == list(range(8))
    assert [trial["steps"] for trial in build_report(run.path)["trials"]] == [8, 4]


def test_processes_without_ranks_that_ran_together_are_ranks(load):
    assert load(training(Trace(pid=1)), training(Trace(pid=2))).trial["ranks"] == 2


def test_the_same_trace_twice_counts_once(load):
    run = load(training(Trace()), training(Trace()))
    assert len(run.steps) == 4
    assert "same trace" in run.said[0]


def test_a_lost_collective_spoils_the_matching_of_its_own_step_only(load):
    whole, holed = training(Trace(0, 2)), training(Trace(1, 2))
    whole.kernel(121.5, 130, 1, ALL_REDUCE, stream=21)
    rows = load(whole, holed).collectives
    matched = rows[rows.groupby("seq").seq.transform("size") == 2]
    assert set(matched.step) == {0, 2, 3}
    assert (matched.groupby("seq").step.nunique() == 1).all()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (training(Trace(1, 4)), "different jobs"),
        (training(Trace(1, 2), first=50), "do not hold the same steps"),
        (training(Trace(2, 2)), "rank 2 of 2"),
    ],
)
def test_traces_that_do_not_belong_together_are_refused(load, tmp_path, other, message):
    with pytest.raises(InputError, match=message):
        load(training(Trace(0, 2)), other)
    assert not (tmp_path / "run").exists()


PAIRS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=6)


@given(PAIRS, PAIRS)
@settings(max_examples=150, derandomize=True, deadline=None)
def test_spans_behave_as_sets_of_moments(first, second):
    def spans(pairs):
        return Spans.of(*np.array(pairs, np.int64).reshape(-1, 2).T)

    def moments(pairs):
        return {moment for start, end in pairs for moment in range(start, end)}

    a, b, x, y = spans(first), spans(second), moments(first), moments(second)
    for result, expected in ((a | b, x | y), (a & b, x & y), (a - b, x - y)):
        assert moments(zip(result.starts, result.ends, strict=True)) == expected
        assert result.within(np.array([10]), np.array([30]))[0] == len(expected & set(range(10, 30)))
