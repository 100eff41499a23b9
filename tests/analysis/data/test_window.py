"""`--steps` confines the analysis to a window."""

import json

import pytest
from typer.testing import CliRunner

import stallscope
from benchmarks import synthetic
from stallscope.analysis.data.window import parse_window
from stallscope.cli.app import app
from stallscope.errors import InputError
from stallscope.store.files import read_json, write_json
from tests.support import made_up


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Steps 50 to 99 take 50 ms, and the others 30."""
    return made_up.write(tmp_path_factory.mktemp("window") / "run", made_up.Job(jitter=(0,) * 50 + (20,) * 50))


@pytest.mark.parametrize(
    ("steps", "count", "step_ms"),
    [("0-49", 50, 30), ("50-", 50, 50), ("-9", 10, 30), ((40, 59), 20, 40), (range(90, 500), 10, 50), (None, 100, 40)],
)
def test_the_library_uses_only_the_window(run, steps, count, step_ms):
    loaded = stallscope.load(run, steps=steps)
    assert (len(loaded.steps), loaded.report["trials"][0]["steps"]) == (count, count)
    assert loaded.report["configs"][0]["step_ms"] == pytest.approx(step_ms)


def test_the_commands_take_it_and_two_windows_can_be_compared(run):
    def printed(*words):
        return json.loads(CliRunner().invoke(app, [*words, str(run), "--steps", "50-99", "--format", "json"]).stdout)

    report = printed("report")
    assert report["configs"][0]["step_ms"] == 50 and "steps 50 to 99" in report["notes"][0]
    assert printed("predict", "--without", "network")["step_ms"] == pytest.approx(50)
    early, late = stallscope.load(run, "0-49"), stallscope.load(run, "50-99")
    assert early.compare(late)["delta_ms"]["compute"] == pytest.approx(20)


def test_a_window_of_a_job_that_recorded_no_end_has_its_wall_time(tmp_path):
    run = made_up.write(tmp_path / "run", made_up.Job(jitter=(0,) * 100))
    for path in run.glob("trials/*/ranks/*.json"):
        write_json(path, read_json(path) | {"started_ns": 0})
    assert stallscope.load(run, "50-99").report["trials"][0]["wall_s"]["total"] > 0


def test_each_hosts_samples_are_cut_by_its_own_clock(tmp_path):
    synthetic.write_run(tmp_path, [synthetic.Job(ranks=9, compute_ms=200)], steps=100)
    loaded = stallscope.load(tmp_path, "50-59")
    times = loaded.samples.groupby("host")["time_ns"].agg(["min", "max"])
    starts = loaded.steps.query("step == 50 and rank in (0, 8)")["start_ns"].to_numpy()
    assert ((starts - 10**9 < times["min"]) & (times["min"] <= starts)).all()
    assert (times["max"] - times["min"]).between(2e9, 4e9).all()


@pytest.mark.parametrize("given", ["", "-", "5", "9-3", "a-b", "1-2-3", (3, 1), (-1, 4), range(0, 9, 2)])
def test_a_bad_window_is_refused(given):
    with pytest.raises(InputError, match="--steps is"):
        parse_window(given)


def test_a_window_beyond_the_run_says_what_there_is(run):
    with pytest.raises(InputError, match="has steps 0 to 99"):
        stallscope.load(run, "100-200")
