"""How a traced job stands, by its ranks' records."""

import os
import time

import pytest

from stallscope.analysis.data.status import outcome_of
from stallscope.store.files import write_json
from stallscope.store.layout import TrialFolder
from stallscope.store.liveness import SILENCE_S, process_identity


def failed(message, at=0, kind="RuntimeError", **more):
    return {"state": "failed", "error": {"type": kind, "message": message, "time_ns": at}, **more}


FINISHED = {"state": "finished"}
ALIVE = {"state": "running", "supervisor": "another-host/7/1"}
SILENT = ALIVE | {"age_s": SILENCE_S + 1}
ALIVE_HERE = SILENT | {"supervisor": process_identity(os.getpid())}
PID_REUSED = ALIVE | {"supervisor": process_identity(os.getpid()) + "0"}
TERMINATED = failed("the process was killed by SIGTERM", terminated=True)
LOST_PEER = failed("Connection closed by peer")


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([FINISHED, FINISHED], ("ok",)),
        ([FINISHED, ALIVE], ("running",)),
        ([SILENT, ALIVE], ("running",)),
        ([LOST_PEER, ALIVE], ("running",)),
        ([LOST_PEER, FINISHED], ("failed", "crash", 1, "node-1")),
        ([ALIVE_HERE], ("running",)),
        ([PID_REUSED], ("failed", "killed", None, None)),
        ([SILENT, SILENT], ("failed", "killed", None, None)),
        ([TERMINATED, LOST_PEER], ("failed", "killed", None, None)),
        ([TERMINATED, ALIVE], ("failed", "killed", None, None)),
        ([TERMINATED, SILENT], ("failed", "killed", None, "node-1")),
        ([LOST_PEER, SILENT], ("failed", "killed", None, "node-1")),
        ([TERMINATED, failed("bad shape", at=9)], ("failed", "crash", 1, "node-1")),
        ([LOST_PEER, failed("bad shape", at=9), ALIVE], ("failed", "crash", 1, "node-1")),
        ([failed("", kind="KeyboardInterrupt"), LOST_PEER], ("failed", "interrupted", None, None)),
        ([{"state": "running"}], ("failed", "unfinished", 0, "node-0")),
    ],
)
@pytest.mark.parametrize("readers_clock_s", [0, 3600, -3600])
def test_status_and_blame_whatever_the_readers_clock_says(tmp_path, monkeypatch, ranks, expected, readers_clock_s):
    trial, now = TrialFolder(tmp_path), time.time()
    records = [{"rank": rank, "host": f"node-{rank}", **record} for rank, record in enumerate(ranks)]
    for record in records:
        write_json(path := trial.rank_record(record["rank"]), record)
        os.utime(path, (now, now - record.get("age_s", 0)))
    monkeypatch.setattr("stallscope.store.liveness.time.time", lambda: now + readers_clock_s)
    status, failure = outcome_of(trial, records)
    assert (status, *(failure[key] for key in ("kind", "rank", "host") if failure)) == expected


def test_a_job_that_ends_well_while_it_is_read_was_not_killed(tmp_path):
    trial = TrialFolder(tmp_path)
    write_json(trial.rank_record(0), {"rank": 0, **FINISHED})
    assert outcome_of(trial, [{"rank": 0, **PID_REUSED}]).status == "ok"
