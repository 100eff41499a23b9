"""The size of what the model trains on."""

import json

import torch

from stallscope.tracer.probes.shapes import InputShapes


def test_the_smallest_and_the_largest_input_are_kept_by_their_main_tensor():
    record = {}
    shapes = InputShapes(record)
    counts = [shapes.count([torch.zeros(4), torch.zeros(4, length)]) for length in (50, 20, 90, 30)]
    assert (counts, shapes.count([])) == ([204, 84, 364, 124], 0)
    assert record == {"input_shapes": {"smallest": [4, 20], "largest": [4, 90]}}


def test_sparse_and_nested_inputs_are_counted_too():
    record, rows = {}, [torch.zeros(2, 3), torch.zeros(5, 3)]
    inputs = [torch.eye(9).to_sparse(), torch.nested.as_nested_tensor(rows, layout=torch.jagged)]
    assert [*map(InputShapes(record).count, ([each] for each in inputs))] == [81, 21]
    assert json.dumps(record["input_shapes"]) == '{"smallest": [21], "largest": [9, 9]}'


def test_a_step_counts_all_its_training_passes_and_no_other(traced, tmp_path):
    steps = traced("accumulate", "teacher", "validate-inline").table("steps")
    assert set(steps["input_elements"]) == {2 * 4 * 8}
    record = json.loads((tmp_path / "run/trials/c00-r0/ranks/rank-00001.json").read_text())
    assert record["input_shapes"] == {"smallest": [4, 8], "largest": [4, 8]}
