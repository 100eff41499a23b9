"""Each kind of slowdown that people report gives its finding, with the right next step."""

import pytest

from stallscope.analysis.wording import rate
from tests.support.played import fetch, meet

WORK = ("forward", 50)


def findings(job, schedule, machine=None, samples=(), cores=16, quota=None, threads=1, workers=0, **more):
    """The job has two ranks on each host, and all hosts are like the first."""
    cpu = {"affinity": list(range(cores)), "quota": quota, "threads": threads}
    loader = {"kind": "DataLoader", "dataset": "D", "trains": True, "num_workers": workers, "shards": job.ranks}
    model = {"gradient_bytes": job.payload, "sync_batch_norms": 20, "buffer_bytes": 0, "group_size": job.ranks}

    def record(rank):
        return {"host": "a" * (1 + rank // 2), "cpu": cpu, "loaders": [loader], "models": [model], **more}

    trial = job.play(schedule, record=record, machine=machine, samples=samples)
    return {finding["kind"]: finding for finding in trial["findings"]}


def test_a_healthy_job_has_no_findings(job):
    assert findings(job, lambda rank, step: [fetch(cpu=1), WORK, meet(1)]) == {}


@pytest.mark.parametrize(("faults", "kind"), [(0, "slow_storage"), (12, "page_faults")])
def test_a_slow_disk_is_not_met_with_more_workers(job, faults, kind):
    found = findings(job, lambda rank, step: [fetch(storage=500, faults=faults), WORK, meet(1)])
    assert list(found) == [kind]
    assert (found[kind]["cause"], found[kind]["at_stake_ms"]) == ("disk_io", 500)
    assert "worker" not in found[kind]["next_step"] and "loader.num_workers" not in found[kind]["settings"]


@pytest.mark.parametrize(("cores", "settings"), [(16, {"loader.num_workers": 3}), (2, {})])
def test_workers_are_advised_only_where_there_are_cores_for_them(job, cores, settings):
    found = findings(job, lambda rank, step: [fetch(cpu=150), WORK, meet(1)], cores=cores)
    assert found["heavy_preprocessing"]["settings"] == settings


@pytest.mark.parametrize(
    ("facts", "kind", "told"),
    [
        ({"quota": 1.5, "workers": 4}, "cpu_quota", "quota of 1.5 cores"),
        ({"cores": 1, "workers": 4}, "narrow_affinity", "core 0 alone of 16"),
        ({"threads": 16}, "too_many_threads", "16 threads"),
        ({"workers": 12}, "too_few_cores", "12 workers each on 16 cores"),
        ({}, "busy_neighbours", "other processes"),
    ],
)
def test_contention_is_explained_by_the_cores_allowed(job, facts, kind, told):
    found = findings(job, lambda rank, step: [WORK, ("runq", 50), meet(1)], {"logical_cores": 16}, **facts)
    assert list(found) == [kind] and told in found[kind]["summary"]


def test_accumulation_without_no_sync_puts_the_extra_reductions_at_stake(job):
    found = findings(job, lambda rank, step: [WORK, meet(30)] * 4)
    assert (found["repeated_reductions"]["at_stake_ms"], found["slow_link"]["at_stake_ms"]) == (90, 30)


def test_many_small_collectives_are_bound_by_latency(job):
    found = findings(job, lambda rank, step: [WORK, *[meet(2, "all_gather", 512)] * 10, meet(1)])
    assert list(found) == ["small_collectives"] and "SyncBatchNorm" in found["small_collectives"]["next_step"]


def test_a_slow_link_names_the_interface_that_carried_the_bytes(job):
    sent = {"eth0": 1e9, "ib0": 1e3}
    samples = [(at, "net_sent_bytes", name, at * count) for at in (1, 2) for name, count in sent.items()]
    summary = findings(job, lambda rank, step: [WORK, meet(80)], samples=samples)["slow_link"]["summary"]
    assert rate(8 * job.payload * 2 * (job.ranks - 1) / job.ranks / 0.08) in summary and "a:eth0" in summary


@pytest.mark.parametrize(
    ("transports", "named"),
    [(["NVLS", "P2P/CUMEM"], False), (["NET/IB/GDRDMA"], False), ([], False), (["NET/Socket", "P2P/CUMEM"], True)],
)
def test_under_nccl_an_interface_is_named_only_for_sockets(job, transports, named):
    samples = [(at, "net_sent_bytes", "eth0", at * 1e6) for at in (1, 2)]
    record = {"backend": "nccl", "gpu": {"transports": transports}}
    found = findings(job, lambda rank, step: [WORK, meet(80)], samples=samples, **record)["slow_link"]
    assert ("eth0" in str(found), "interface" in found["next_step"]) == (named, named)
    assert all(transport in found["summary"] for transport in transports)


def test_a_slow_rank_is_told_from_uneven_work(job):
    slow = findings(job, lambda rank, step: [WORK, ("backward", 200 * (rank == 1)), meet(1)])
    uneven = findings(job, lambda rank, step: [WORK, ("backward", 200 * (rank == step % 2)), meet(1)])
    assert "Rank 1 spends 200 ms more than its peers in backward" in slow["slow_rank"]["summary"]
    assert list(uneven) == ["uneven_work"] and uneven["uneven_work"]["rank"] is None


@pytest.mark.parametrize(
    ("part", "kind", "cause"),
    [
        ("checkpoint", "checkpoint_writes", "disk_io"),
        ("gc", "garbage_collection", "host"),
        ("blocked", "blocking_call", "host"),
        ("host", "python_overhead", "host"),
    ],
)
def test_one_long_stall_counts_and_is_told_apart(job, part, kind, cause):
    found = findings(job, lambda rank, step: [(part, 2000 * (rank == 0 and step == 7)), WORK, meet(1)])
    assert set(found) == {kind, "rare_stalls"}
    assert (found[kind]["cause"], found[kind]["at_stake_ms"], found[kind]["rank"]) == (cause, 100, 0)
    assert (found["rare_stalls"]["cause"], found["rare_stalls"]["evidence"]["steps"]) == (cause, [7])


def test_trouble_with_memory_is_found(job):
    readings = {"start": 400 * 10**6, "end": 3600 * 10**6}
    memory = {
        when: {"pss_bytes": 4 * 10**9, "workers_pss_bytes": size, "workers": 2} for when, size in readings.items()
    }
    samples = [(1, "shm_used_bytes", "", 60e6), (1, "swap_used_bytes", "", 0), (2, "swap_used_bytes", "", 1e9)]
    found = findings(job, lambda rank, step: [WORK, meet(1)], {"shm_bytes": 64 * 10**6}, samples, memory=memory)
    assert set(found) == {"memory_growth", "shm_nearly_full", "swapping"}
    assert "1.6 GB" in found["memory_growth"]["summary"]
