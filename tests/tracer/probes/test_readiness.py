"""When DDP's buckets are ready."""

import json

import pytest

from benchmarks.launch import run_job
from stallscope.tracer.probes.styles.readiness import ready_points

# The head's gradient is ready first, the slow layer then sleeps, and the small stem comes last.
SCRIPT = """
import time, torch, torch.distributed as dist
from torch import nn

class Slow(nn.Module):
    def forward(self, value):
        value.register_hook(lambda gradient: time.sleep(0.05))
        return value

dist.init_process_group("gloo")
def net():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), Slow(), nn.Linear(8, 40_000))
models = [nn.parallel.DistributedDataParallel(net(), bucket_cap_mb=1, find_unused_parameters=each) for each in (0, 1)]
optimizer = torch.optim.SGD(nn.ModuleList(models).parameters(), 0.0)
for _ in range(6):
    for model in models:
        model(torch.rand(2, 8)).sum().backward()
    optimizer.step()
"""


def test_each_bucket_and_both_sides_of_a_large_gradient_are_kept():
    gradients = [(0.1, 10), (0.2, 9800), *((0.3 + index / 100, 10) for index in range(19))]
    assert ready_points(gradients, [9810, 50, 140]) == [
        (0.1, 0.001),
        (0.2, 0.981),
        (0.34, 0.986),
        (0.47, 0.999),
        (0.48, 1),
    ]


def test_a_bucket_waits_for_those_before_it():
    assert ready_points([(0.9, 50), (0.1, 50)], [50, 50]) == [(0.9, 0.5), (0.9, 1)]


def test_a_large_gradient_that_is_ready_early_is_recorded_so(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert run_job(tmp_path / "train.py", [], tmp_path / "run", steps=5, warmup=4) == [0, 0]
    rebuilt, as_declared = json.loads(next(tmp_path.glob("run/trials/*/ranks/rank-00000.json")).read_text())["models"]
    for model in (rebuilt, as_declared):
        head_at, head_share = next(point for point in model["gradients_ready"] if point[1] > 0.5)
        assert head_share == pytest.approx(1, abs=0.001) and head_share < 1
        assert head_at < model["gradients_ready"][-1][0]
    assert rebuilt["bucket_bytes"] == [4 * 9 * 40_000, 4 * 2 * 72]
