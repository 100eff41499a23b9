"""Intervals, and which differences are believed. The noise here is made up and seeded."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.synthetic import Job, write_run
from stallscope.analysis.comparison import statistics
from stallscope.analysis.report.build import build_report
from stallscope.analysis.report.compare import compare_runs
from stallscope.store.files import read_json, write_json


def test_the_interval_and_the_test_are_students():
    base, new = [50.0, 52.0, 49.0], [60.0, 63.0, 58.0]
    assert statistics.interval(base) == pytest.approx(stats.t.interval(0.95, 2, np.mean(base), stats.sem(base)))
    assert statistics.change(base, new).p_value == pytest.approx(
        stats.ttest_ind(np.log(base), np.log(new)).pvalue, 0.01
    )
    assert statistics.interval([50.0]) is None
    assert statistics.significant([statistics.change([50.0], [500.0])]) == [None]


def test_sweeps_of_fifty_identical_configs_seldom_have_any_difference():
    random = np.random.default_rng(0)

    def has_one():
        base, *others = groups = random.lognormal(4, 0.05, (50, 3)).tolist()
        spread = statistics.Spread.of(*groups)
        return any(statistics.significant([statistics.change(base, other, spread) for other in others]))

    assert sum(has_one() for _ in range(100)) <= 9


def test_the_winner_is_the_config_whose_setting_took_effect(tmp_path):
    jobs = [
        Job({"loader.num_workers": 0, "memory.pin": False}, faults_ms={"preprocess": 50}),
        Job({"loader.num_workers": 0, "memory.pin": True}, compute_ms=20, without_effect=("memory.pin",)),
        Job({"loader.num_workers": 4, "memory.pin": False}),
        Job({"loader.num_workers": 4, "memory.pin": True}, compute_ms=49, without_effect=("memory.pin",)),
        Job({"loader.num_workers": 4, "memory.pin": False, "network.sync": False}, compute_ms=10),
    ]
    report = build_report(write_run(tmp_path, jobs, repeats=3))
    assert [config["difference"]["significant"] for config in report["configs"][1:]] == [False, True, True, True]
    assert (report["best"]["config"], report["best"]["settings"]) == ("c02", {"loader.num_workers": 4})


def test_a_larger_batch_is_compared_by_its_time_per_sample(tmp_path):
    jobs = [Job({"batch.per_rank": 16}), Job({"batch.per_rank": 32}, batch=32, compute_ms=75)]
    report = build_report(write_run(tmp_path, jobs, repeats=3))
    assert report["configs"][1]["difference"]["basis"] == "sample"
    assert report["best"]["speedup"] == pytest.approx(2 * 52.5 / 78, rel=0.04)


def test_unlike_machines_draw_a_warning(tmp_path):
    base, same, other = (write_run(tmp_path / name, [Job()]) for name in "abc")
    for path in other.glob("trials/*/machines/*.json"):
        write_json(path, read_json(path) | {"logical_cores": 8})
    assert not any("are unlike" in warning for warning in compare_runs(base, same)["warnings"])
    assert "The runs are unlike: the number of cores was 64 and is 8." in compare_runs(base, other)["warnings"]


def test_a_steady_cause_shows_through_a_noisy_one_unless_it_only_moved_there():
    base = np.array([[50, 0.1, 2], [51, 0.2, 12], [49, 0.1, 3]])  # compute, host, contention
    assert statistics.shifted_by_cause(base, np.array([[50, 10.1, 3], [49, 10.2, 14], [51, 10.0, 2]]))
    assert not statistics.shifted_by_cause(base, base[::-1] * 1.01)
    assert not statistics.shifted_by_cause(base, np.array([[30, 0.1, 10], [31, 0.1, 45], [30, 0.2, 15]]))
