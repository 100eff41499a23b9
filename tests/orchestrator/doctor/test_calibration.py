import pytest

from stallscope.host import machine
from stallscope.host.calibration import calibration_file, stored_calibration
from stallscope.orchestrator.doctor import node
from stallscope.schema.calibration import Calibration


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_the_costs_are_measured_and_kept_for_this_kind_of_machine(monkeypatch):
    monkeypatch.setattr(node, "_MOST_BUSY", 2)
    record, here = node.calibrate(200), machine.describe()
    assert {"gloo_ms_per_mb", "worker_fork_ms", "batch_send_ms"} <= record["costs"].keys() <= set(Calibration._fields)
    assert stored_calibration(here) == record
    assert stored_calibration(here | {"cpu_model": "another"}) is None
    calibration_file(here).write_text('{"costs": 3}')
    assert stored_calibration(here) is None


def test_a_busy_machines_costs_are_not_kept(monkeypatch):
    monkeypatch.setattr(node, "_probe", lambda *_: ([{"busy_share": 0.5, "costs": {"gloo_hop_ms": 9}}], {}))
    assert "took 50%" in node.calibrate(1)["error"]
    assert stored_calibration(machine.describe()) is None
