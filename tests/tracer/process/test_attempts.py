"""Which trial a rank claims, by its launcher's variables and what the run folder holds."""

import multiprocessing
import os
from unittest import mock

import pytest

from stallscope.errors import InputError
from stallscope.store.files import read_json, write_json
from stallscope.store.layout import RunFolder
from stallscope.tracer.process import job
from stallscope.tracer.process.attempts import Claim

SLURM = {"SLURM_JOB_ID": "7"}
STANDALONE = [{"TORCHELASTIC_RUN_ID": f"{digit * 8}-1111-2222-3333-444444444444"} for digit in "ab"]


@pytest.fixture
def claim(tmp_path):
    def take(rank=0, size=1, env=None, end=None, **changes):
        with mock.patch.dict(os.environ, {"RANK": str(rank), "WORLD_SIZE": str(size), **(env or {})}, clear=True):
            record = {"source": "trace", "script": "train.py", "args": [], "configs": [], "job": job.ids()}
            made = Claim(RunFolder(tmp_path / "run"), record | changes)
            made.take()
        path = made.trial.rank_record(rank)
        write_json(path, read_json(path) | made.extra | (end or {}))
        return made

    return take


FINISHED = {"state": "finished"}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"env": SLURM, "end": FINISHED}, {"env": SLURM | {"SLURM_RESTART_COUNT": "1"}, "args": ["--resume"]}),
        ({"env": SLURM | {"TORCHELASTIC_RUN_ID": "1"}}, {"env": SLURM | {"TORCHELASTIC_RUN_ID": "2"}}),
        ({"env": STANDALONE[0]}, {"env": STANDALONE[1]}),
        ({"end": {"state": "failed"}}, {}),
        ({"end": FINISHED | {"signalled": True}}, {}),
        ({"end": FINISHED}, {"env": {"KUBERNETES_SERVICE_HOST": "x"}, "args": ["--resume"]}),
        ({"env": SLURM | {"STALLSCOPE_JOB_ID": "a"}}, {"env": {"SLURM_JOB_ID": "8", "STALLSCOPE_JOB_ID": "a"}}),
    ],
    ids=["requeue", "new rdzv-id", "standalone", "crash", "preemption", "pod", "chain of jobs"],
)
def test_a_restart_is_a_further_trial(claim, first, second):
    assert [claim(**first).number, claim(**second).number] == [0, 1]


@pytest.mark.parametrize(
    ("first", "second", "told"),
    [
        ({"env": SLURM}, {"env": {"SLURM_JOB_ID": "8"}}, "another id"),
        ({"env": {"TORCHELASTIC_RUN_ID": "a"}}, {"env": {"TORCHELASTIC_RUN_ID": "b"}}, "another id"),
        ({"env": STANDALONE[0], "end": FINISHED}, {"env": STANDALONE[1]}, "has finished"),
        ({"env": SLURM}, {"env": SLURM, "script": "eval.py"}, "ran train.py"),
        ({}, {"args": ["--lr=2"]}, "other arguments"),
        ({}, {"configs": [{"id": "c00", "settings": {"cpu.threads": 1}}]}, "--set"),
    ],
)
def test_another_jobs_folder_is_refused_and_left_as_it_is(claim, tmp_path, first, second, told):
    claim(**first)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(InputError, match=told):
        claim(**second)
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}


def test_hosts_may_have_arguments_of_their_own_and_swap_ranks_in_a_restart(claim):
    launches = [(0, "a"), (1, "b"), (0, "b"), (1, "a")]
    assert [claim(rank, 2, args=[host]).number for rank, host in launches] == [0, 0, 1, 1]


def test_agents_that_count_restarts_differently_meet_in_one_trial(claim):
    counts = [(0, 0), (1, 0), (0, 0), (1, 1), (0, 1), (1, 1)]
    numbers = [claim(rank, 2, {"TORCHELASTIC_RESTART_COUNT": str(count)}).number for rank, count in counts]
    assert numbers == [0, 0, 1, 1, 2, 2]


def test_a_larger_world_does_not_spill_into_the_attempt_before(claim):
    claim(0, 2), claim(1, 2)
    grown = [claim(rank, 4) for rank in (3, 0, 2, 1)]
    assert [each.number for each in grown] == [1] * 4
    assert "world size of 4" in grown[0].extra["notes"][1]


def test_a_rank_that_never_started_leaves_no_place_for_the_requeued_job(claim):
    claim(0, 2, SLURM)
    assert claim(1, 2, SLURM | {"SLURM_RESTART_COUNT": "1"}).number == 1


def test_a_rank_in_the_wrong_attempt_moves_and_leaves_nothing_behind(claim):
    first, early, late = claim(0, 2), claim(1, 2), claim(0, 2)
    early.move_to_newest()
    assert (early.trial, len(late.trial.rank_records())) == (late.trial, 2)
    assert first.trial.rank_records() == [first.trial.rank_record(0)]


def test_a_stale_listing_overwrites_nothing(claim, monkeypatch):
    monkeypatch.setattr(RunFolder, "trials", lambda run: [])
    assert [claim(rank, 2).number for rank in (0, 1, 1, 0, 0, 1)] == [0, 0, 1, 1, 2, 2]


def test_ranks_that_race_all_get_the_same_number(claim, tmp_path):
    ranks, context = 8, multiprocessing.get_context("fork")
    together = context.Barrier(ranks)

    def restart_often(rank):
        for number in range(5):
            together.wait(60)
            assert claim(rank, ranks).number == number

    processes = [context.Process(target=restart_often, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * ranks
    assert len(list(tmp_path.glob("run/trials/*/ranks/*"))) == 5 * ranks
