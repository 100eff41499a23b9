"""A traced job can be read while it runs, and however it ends. All jobs run side by side, and are asleep mostly."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest

import stallscope
from stallscope.analysis.render import document, terminal
from stallscope.analysis.report.build import build_report
from stallscope.store.layout import RunFolder
from stallscope.store.parquet import read_tables
from tests.support.sandbox import wait_until

TRACE = [sys.executable, "-m", "stallscope", "trace", "--out", "run", Path(__file__).parent / "scripts" / "endless.py"]


class Job:
    def __init__(self, folder, **env):
        self.folder, self.run = folder, folder / "run"
        self.trial = RunFolder(self.run).trial("c00-r0")
        options = {"cwd": folder, "env": os.environ | env | {"TMPDIR": str(folder)}, "start_new_session": True}
        with open(folder / "stderr", "w") as errors:
            self.process = subprocess.Popen(TRACE, stderr=errors, **options)

    def stored(self):
        return len(read_tables(self.trial.table_files("steps"), "steps")[0])

    def done(self):
        return len((self.folder / "steps.log").read_text().split())

    def errors(self):
        return (self.folder / "stderr").read_text()

    def stop(self):
        (self.folder / "stop").touch()
        return self.process.wait(60)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    names = {"finishes": {}, "killed": {}, "preempted": {"HANDLER": ""}, "vanishes": {}}
    started = {name: Job(tmp_path_factory.mktemp(name), **env) for name, env in names.items()}
    try:
        wait_until(lambda: all(job.stored() > 30 for job in started.values()))
        yield started
    finally:
        for job in started.values():
            if job.process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(job.process.pid, signal.SIGKILL)
                job.process.wait()


def test_a_running_job_has_a_verdict_and_ends_as_plain_parquet(jobs):
    job = jobs["finishes"]
    run = stallscope.load(job.run)
    (trial,), (config,) = run.report["trials"], run.report["configs"]
    assert (trial["status"], trial["failure"], config["status"], config["failed"]) == ("running", None, "running", 0)
    assert config["verdict"]["cause"] == trial["verdict"]["cause"] is not None
    assert "the guilty line" in config["lines"][0]["source"] and len(run.samples)
    assert "still running" in terminal.render(document.of_report(run._report))
    assert "still running" in " ".join(run.compare(jobs["killed"].run)["warnings"])
    assert run.predict(without=trial["verdict"]["cause"])["config"] == "c00"
    assert (job.stop(), job.errors()) == (0, "")
    assert pd.read_parquet(job.trial.path / "steps")["step"].tolist() == list(range(job.done()))
    assert not job.trial.live.exists() and build_report(job.run)["trials"][0]["status"] == "ok"


def test_sigkill_of_everything_leaves_the_steps_and_does_not_read_as_running(jobs):
    job = jobs["killed"]
    os.killpg(job.process.pid, signal.SIGKILL)
    job.process.wait()
    (trial,) = build_report(job.run)["trials"]
    assert (trial["status"], trial["failure"]["kind"], trial["failure"]["rank"]) == ("failed", "killed", None)
    assert trial["steps"] == job.stored() - 5 and trial["verdict"]["cause"] and trial["lines"]


def test_sigterm_blames_no_rank_and_the_wall_time_spans_the_restart(jobs):
    job = jobs["preempted"]
    job.process.terminate()
    assert job.process.wait(60) == 1  # its handler has raised
    (job.folder / "stop").touch()
    assert Job(job.folder).stop() == 0
    report = build_report(job.run)
    first, second = report["trials"]
    assert (first["failure"]["kind"], first["failure"]["rank"], second["status"]) == ("killed", None, "ok")
    assert report["configs"][0]["verdict"] == first["verdict"] and first["verdict"]["cause"]
    wall = report["configs"][0]["wall_s"]
    records = [pd.read_json(path, typ="series") for path in sorted(job.run.glob("trials/*/ranks/*"))]
    assert wall.pop("total") == pytest.approx((records[1]["last_seen_ns"] - records[0]["started_ns"]) / 1e9, abs=0.01)
    assert wall["between_restarts"] > 0


def test_an_out_that_vanishes_leaves_the_job_alone_and_the_rest_can_be_copied_in(jobs):
    job = jobs["vanishes"]
    job.run.rename(job.folder / "away")
    wait_until(lambda: "waits on this node" in job.errors())
    assert job.stop() == 0 and not job.run.exists() and "Traceback" not in job.errors()
    (job.folder / "away").rename(job.run)
    shutil.copytree(re.search(r"kept in (\S+)", job.errors())[1], job.run, dirs_exist_ok=True)
    run = stallscope.load(job.run)
    assert run.steps["step"].tolist() == list(range(job.done()))
    assert (run.report["trials"][0]["status"], run.report["trials"][0]["notes"]) == ("ok", [])
