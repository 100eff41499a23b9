"""Real torch.profiler traces of gloo jobs on the CPU."""

import os
import subprocess
import sys

import pytest

from stallscope.analysis.report.build import build_report
from tests.support.profiler_traces import Imported
from tests.tracer.cuda.tracing import SCRIPTS, Traced


@pytest.mark.alone
def test_a_users_own_traces_name_the_rank_with_the_slow_dataset(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, SCRIPTS / "profiled_ddp.py", tmp_path], env=environment, check=True, timeout=120)
    run = Imported([tmp_path], tmp_path / "run")
    (trial,) = build_report(run.path)["trials"]
    assert (trial["ranks"], trial["steps"], trial["gpu"], trial["budget_ms"]["h2d"]) == (2, 4, None, None)
    assert (trial["verdict"]["cause"], trial["verdict"]["rank"]) == ("input_other", 1)
    assert run.collectives.payload_bytes.max() == 4 * 4353  # the model's gradients


def test_profiled_steps_are_extra_and_come_back_as_a_run_of_their_own(tmp_path):
    options = ("--steps", "8", "--profile")
    run = Traced(tmp_path / "run", "plain_ddp.py", "--cpu", "--sleep-ms", "30", options=options, ranks=2)
    assert (run.report["steps"], run.report["profile"]["steps"], run.report["notes"]) == (4, 3, [])
    assert run.report["profile"]["budget_ms"]["input_other"] > 20
    (profiled,) = build_report(run.path / "profile")["trials"]
    assert (profiled["ranks"], profiled["network"]["collectives_per_step"]) == (2, 1)

    (run.path / "trials/c00-r0/profiles/rank-00001.pt.trace.json.gz").write_text("{")
    (run.path / "profile/trials/c00-r0/ranks/rank-00001.json").unlink()
    (trial,) = build_report(run.path)["trials"]
    assert (trial["steps"], trial["profile"]) == (4, None)
    assert "rank-00001" in trial["notes"][0]
