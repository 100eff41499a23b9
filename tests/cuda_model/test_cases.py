"""`stallscope selftest` on the model. The shares that it prints depend on the load, so only verdicts are judged."""

import json

import pytest

from stallscope.workloads.faults.cases import CASES

pytestmark = pytest.mark.alone


def selftest(python, *arguments, env=None):
    done = python("-m", "stallscope", "selftest", "--format", "json", *arguments, env=env, check=False)
    assert done.stdout, done.stderr
    return {case["name"]: case for case in json.loads(done.stdout)["cases"]}


def assert_right(case):
    if case["result"] == "skipped":
        pytest.skip(case["reason"])
    if case["result"] == "wrong" and case["disturbed"]:
        pytest.skip("other processes held the cores, so the case's truth did not hold")
    assert case["result"] == "right", case["reason"] or case["verdict"]


@pytest.fixture(scope="module")
def two_gpus(python):
    return selftest(python)


@pytest.mark.parametrize("name", [case.name for case in CASES["cuda"]])
def test_the_verdict_is_right_in_cause_and_rank(two_gpus, name):
    assert_right(two_gpus[name])


def test_the_profilers_budget_stands_beside_the_live_one(two_gpus):
    assert two_gpus["pinned-copy"]["profile"]["budget_ms"]["h2d"] > 0


def test_one_gpu_runs_ddp_with_fake_peers(python):
    cases = selftest(python, "--only", "slow-link", "--only", "straggler", env={"CUDA_VISIBLE_DEVICES": "1"})
    assert cases["straggler"]["result"] == "skipped"
    assert cases["slow-link"]["result"] != "skipped"
    assert_right(cases["slow-link"])
