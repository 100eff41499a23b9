from concurrent.futures import ThreadPoolExecutor

import pytest

from stallscope.cli import running
from stallscope.errors import InputError


@pytest.fixture(autouse=True)
def in_one_second(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(running.time, "strftime", lambda _: "20250101-120000")


def test_runs_that_start_together_get_folders_of_their_own():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: running.run_folder(None, "train"), range(8)))) == 8


def test_resume_passes_over_a_folder_that_a_killed_run_left_empty():
    first, _ = running.run_folder(None, "train"), running.run_folder(None, "train")
    (first / "run.json").touch()
    assert running.run_folder(None, "train", resume=True) == first


@pytest.mark.parametrize("make", [lambda path: path.touch(), lambda path: path.symlink_to("nowhere")])
def test_a_runs_that_is_no_folder_is_refused(tmp_path, make):
    make(tmp_path / "runs")
    with pytest.raises(InputError, match="Give --out"):
        running.run_folder(None, "train")
