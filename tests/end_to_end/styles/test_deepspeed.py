"""DeepSpeed is not among the test dependencies. These run where it is installed."""

import json
from importlib.util import find_spec

import pytest

from .launches import Style

pytestmark = pytest.mark.skipif(find_spec("deepspeed") is None, reason="DeepSpeed is not installed")


@pytest.mark.parametrize("stage", ["1", "2", "3"])
def test_zero_has_one_step_for_each_update_and_the_same_losses(launch, stage):
    style = Style("with_deepspeed", stage, libraries=("deepspeed",))
    result = launch("trace", style)
    assert result.code == 0, result.output
    assert result.steps == [list(range(12))] * 2
    assert result.logs == launch("plain", style).logs
    record = json.loads(next(result.folder.glob("run/trials/*/ranks/*.json")).read_text())
    assert (record["styles"], record["unsupported"]) == (["deepspeed"], [])
    rows = result.table("collectives").query("step >= 2")
    assert "all_gather" in set(rows.query("phase == 'forward'" if stage == "3" else "phase == 'optimizer'")["kind"])
    assert (rows.groupby(["group", "seq"])["rank"].nunique() == 2).all()
    assert (result.table("steps").query("step >= 2")["samples"] == 8).all()
