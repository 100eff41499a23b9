"""The decisions that need no Ray: capacity, secrets, blame, and the command line's checks."""

import subprocess
from dataclasses import replace

import pytest

from stallscope.errors import InputError
from stallscope.orchestrator import failures
from stallscope.orchestrator.compute.capacity import ClusterNode, choices, refusal, suitable, with_ranks
from stallscope.orchestrator.sweep.plan import make_plan
from tests.support.sandbox import STALLSCOPE

HEAD, SMALL, BIG = (ClusterNode(name, name, name, 8, gpus) for name, gpus in (("head", 0), ("small", 2), ("big", 8)))
END = failures.RankEnd(0, "a", 1, 0, 3, None, "", 0, False)


def plan(**settings):
    return make_plan("train.py", [{key.replace("__", "."): value for key, value in settings.items()}])


def test_each_rank_gets_a_gpu_where_the_cluster_has_any():
    assert suitable([HEAD, SMALL, BIG], plan(ranks_per_node=4)) == [BIG]
    said = refusal([HEAD, SMALL, BIG], plan(nodes=2, ranks_per_node=4), embedded=False)
    assert "2 nodes with 4 GPUs" in said and "1 node (cores: 8, GPUs: 2)" in said
    assert refusal([SMALL], plan(ranks_per_node=4, network__backend="gloo"), embedded=True) is None
    assert refusal([HEAD], plan(ranks_per_node=64), embedded=True) is None


def test_nodes_are_of_one_kind_where_there_are_enough_and_have_a_gpu_for_each_rank():
    other = ClusterNode("other", "other", "other", 8, 2)
    assert choices([SMALL, BIG], plan(ranks_per_node=4, network__backend="gloo")) == [[BIG]]
    assert choices([HEAD, SMALL, other, BIG], plan(nodes=2)) == [[SMALL, other]]
    assert choices([HEAD, SMALL, BIG], plan(nodes=2)) == [[BIG, SMALL]]
    assert choices([SMALL, other, BIG], plan(), earlier_hosts={"other"}) == [[other], [BIG], [SMALL, other]]


def test_a_config_without_ranks_takes_the_gpus_if_its_batch_allows():
    assert with_ranks(plan(), 8).configs[0]["settings"]["ranks_per_node"] == 8
    assert with_ranks(plan(ranks_per_node=2), 8).configs[0]["settings"]["ranks_per_node"] == 2
    with pytest.raises(InputError, match="does not divide"):
        with_ranks(plan(batch__global=12), 8)


def test_a_rank_that_only_lost_its_peer_is_not_blamed_whatever_the_clocks_say():
    peer = replace(END, error="RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer")
    cause = replace(END, rank=5, host="b", time_ns=10**12, error="KeyError: 'label'")
    assert failures.first_failure([peer, cause])["rank"] == 5


def test_a_shortage_that_the_script_got_over_is_not_the_cause():
    end = replace(END, error="ZeroDivisionError: division by zero", log_tail="CUDA out of memory, retrying")
    assert failures.first_failure([end])["kind"] == "crash"


def test_a_worker_that_the_kernel_killed_is_host_memory_only_with_the_kernels_word():
    end = replace(END, error="RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed. ")
    assert failures.first_failure([end])["kind"] == "crash"
    assert failures.first_failure([replace(end, oom_kills=1)])["kind"] == "host_oom"


def stallscope(folder, *words):
    (folder / "train.py").write_text("raise SystemExit('must not run')")
    return subprocess.run([*STALLSCOPE, *words], cwd=folder, capture_output=True, text=True)


def test_everything_after_the_script_is_the_scripts(tmp_path):
    shown = stallscope(tmp_path, "run", "--dry-run", "train.py", "--steps", "5", "--help", "--", "-m")
    assert "train.py --steps 5 --help -- -m" in shown.stdout
    assert "3 trials" in shown.stdout and "60, of which 5" in shown.stdout
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["trian.py"], "trian.py does not exist"),
        (["-m", "src/train.py"], "module's name"),
        (["--nodes", "2", "train.py"], "the embedded Ray has 1 node"),
        (["--ranks-per-node", "0", "train.py"], "--ranks-per-node 0"),
        (["--nodes", "1", "--set", "nodes=2", "train.py"], "disagree"),
        (["--timeout", "soon", "train.py"], "--timeout"),
        (["--data", "nowhere", "train.py"], "--data nowhere"),
        (["--out", "train.py", "train.py"], "nothing was overwritten"),
        (["--out", "train.py/run", "train.py"], "cannot create"),
        (["--resume", "train.py"], "--out"),
    ],
)
def test_bad_input_is_refused_before_ray_starts(tmp_path, words, said):
    refused = stallscope(tmp_path, "run", *words)
    assert refused.returncode == 2
    assert said in refused.stderr
    assert "starting Ray" not in refused.stderr and "Traceback" not in refused.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
