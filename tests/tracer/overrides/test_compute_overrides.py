"""Precision, compilation, fused optimizers and garbage collection, observed from inside real ranks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from stallscope.store.layout import RunFolder

SCRIPTS = Path(__file__).with_name("scripts")
EAGER = {"compute.autocast": "bf16", "compute.fused_optimizer": True, "compute.tf32": True, "cpu.gc_interval": 3}
CASES = {"eager": ("plain", EAGER), "compiled": ("plain", {"compute.compile": True}), "own": ("own", EAGER)}


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    root = tmp_path_factory.mktemp("computing")
    cases = {
        name: {"scene": scene, "nodes": 1, "ranks": 1 + (name == "eager"), "settings": given, "script": "computing.py"}
        for name, (scene, given) in CASES.items()
    }
    (root / "cases.json").write_text(json.dumps(cases))
    subprocess.run([sys.executable, "-m", "tests.tracer.overrides.scripts.launch", root], check=True, timeout=200)

    def read(name, rank=0):
        (trial,) = RunFolder(root / name).trials()
        record = json.loads(trial.rank_record(rank).read_text())
        assert record["state"] == "finished", trial.log(rank).read_text()
        return json.loads((root / name / f"seen-{rank}.json").read_text()), record["effective"]

    return read


def test_autocast_holds_inside_the_model_and_leaves_its_outputs_and_copies_alone(observed):
    seen, effects = observed("eager")
    assert seen["inside"] == ["torch.float32"] + ["torch.bfloat16"] * 7 and set(seen["outputs"]) == {"torch.float32"}
    assert seen["copy_is_its_own"] and effects["compute.autocast"]["applied"]


def test_the_optimizer_is_fused_although_the_script_asked_for_foreach(observed):
    seen, effects = observed("eager")
    assert seen["fused"] is True and effects["compute.fused_optimizer"]["note"] == "AdamW"


def test_all_ranks_collect_garbage_in_the_same_steps_and_in_no_other(observed):
    assert [observed("eager", rank)[0]["collected_in"] for rank in (0, 1)] == [[2, 5], [2, 5]]
    assert observed("eager")[1]["cpu.gc_interval"]["applied"]


def test_each_model_is_compiled_once_even_a_plain_sequential(observed):
    seen, effects = observed("compiled")
    assert seen["graphs"] == 2 and seen["copy_is_its_own"] and effects["compute.compile"]["applied"]


def test_what_the_script_does_itself_or_cannot_do_is_recorded_as_without_effect(observed):
    notes = {key: effect["note"] for key, effect in observed("own")[1].items() if not effect["applied"]}
    assert "uses autocast itself" in notes["compute.autocast"] and "no GPU" in notes["compute.tf32"]
    assert "RMSprop has no fused" in notes["compute.fused_optimizer"] and "off itself" in notes["cpu.gc_interval"]
