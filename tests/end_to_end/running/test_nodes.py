"""Of two Ray nodes, one joins late, and is later lost."""

import os
import shutil
import tempfile
from types import SimpleNamespace

import pytest

from tests.end_to_end.running.support import SCRIPTS, facts, results_of, start_plans, steps, trials
from tests.support.sandbox import LocalCluster, Sandbox, command_line, wait_until

BOTH = {"nodes": 2, "ranks_per_node": 1}


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    work = tmp_path_factory.mktemp("nodes")
    shutil.copy(SCRIPTS / "job.py", work)
    hold = work / "signals" / "hold"
    hold.parent.mkdir()
    hold.touch()
    job = {"script": "job.py", "steps": 8, "configs": [BOTH], "writable": ["signals", "both", "parallel"]}
    held = job | {"args": ["--hold", hold], "repeats": 2, "out": "runs/lost"}
    side_by_side = {"configs": [{}, {"args.workers": 1}], "repeats": 2, "parallel": 2}
    seen = SimpleNamespace(runs=work / "runs", work=work)
    with Sandbox() as sandbox, tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as home:
        cluster = LocalCluster(sandbox, home)

        def start(plans, wait_s):
            session = {"address": cluster.address, "wait_s": wait_s}
            return start_plans(sandbox, work, plans, session, env=cluster.env)

        driver = start(
            {
                "both": job | {"args": ["--facts", work / "both"]},
                "parallel": job | side_by_side | {"args": ["--facts", work / "parallel"]},
                "lost": held,
            },
            wait_s=90,
        )
        wait_until(lambda: "waiting for nodes to join: 1 of 2" in driver.stderr.readline())
        worker = cluster.add_node()
        wait_until(hold.with_suffix(".reached").exists)
        cluster.kill_node(worker)
        seen.results, _ = results_of(driver)
        seen.lost, seen.lost_steps = trials(seen.runs / "lost"), steps(seen.runs / "lost", "c00-r0")
        wait_until(lambda: not sandbox.trial_processes(), 30)
        seen.left = list(map(command_line, sandbox.processes()))
        seen.litter = [name for name in os.listdir(home) if "stallscope" in name]

        hold.unlink()
        seen.refused, _ = results_of(start({"three": job | {"configs": [{"nodes": 3}]}}, wait_s=0))
        cluster.add_node()
        seen.resumed, _ = results_of(start({"lost": held | {"run": {"resume": True}}}, wait_s=90))
    return seen


def test_a_trial_spans_nodes_once_they_have_joined(story):
    assert story.results["both"]["ok"] == ["c00-r0"]
    assert steps(story.runs / "both", "c00-r0") == [8, 8]


def test_ranks_on_a_cluster_are_free_of_what_ray_changes(story):
    (second,) = facts(story.work / "both", 1)
    place = [second["env"][name] for name in ("GROUP_RANK", "LOCAL_RANK", "WORLD_SIZE", "GLOO_SOCKET_IFNAME")]
    assert place == ["1", "0", "2", "lo"]
    assert second["niceness"] == os.nice(0)
    assert second["blocked_signals"] == []
    assert second["env"].get("OMP_NUM_THREADS") == os.environ.get("OMP_NUM_THREADS")
    assert [name for name in second["env"] if name.startswith("RAY_")] == []


def test_trials_side_by_side_take_different_nodes_and_each_config_meets_both(story):
    assert len(story.results["parallel"]["ok"]) == 4
    scratch = [
        (seen["env"]["TORCHELASTIC_ERROR_FILE"], "--workers" in seen["argv"]) for seen in facts(story.work / "parallel")
    ]
    assert len(set(scratch)) == 4
    assert len({node for node, _ in scratch}) == 2


def test_a_lost_node_ends_the_sweep_with_the_other_nodes_trace(story):
    assert "lost the node" in story.results["lost"]["error"]
    assert list(story.lost) == ["c00-r0"]
    assert story.lost["c00-r0"]["failure"]["kind"] == "node_lost"
    assert len(story.lost_steps) == 1 and story.lost_steps[0] >= 2


def test_a_lost_node_leaves_no_process_or_file_behind(story):
    assert "sleep 600" not in story.left
    assert story.litter == []


def test_a_shape_that_the_cluster_cannot_hold_is_refused_with_what_it_has(story):
    assert story.refused["three"]["exit_code"] == 2
    assert "needs 3 nodes, and the cluster has" in story.refused["three"]["error"]
    assert not (story.runs / "three").exists()


def test_resume_runs_a_trial_again_that_lost_its_node(story):
    assert story.resumed["lost"]["ok"] == ["c00-r0", "c00-r1"]
    assert steps(story.runs / "lost", "c00-r0") == [8, 8]
