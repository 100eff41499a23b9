import json
import shutil
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stallscope
from stallscope.analysis.data.trial import load_run
from stallscope.analysis.report.build import build_report

TRIAL = "trials/c00-r0"


def rewrite(change):
    return lambda path: pq.write_table(change(pq.read_table(path)), path)


def with_column(name, value):
    def change(table):
        values = pa.array([value] * len(table), table.schema.field(name).type)
        return table.set_column(table.schema.get_field_index(name), name, values)

    return rewrite(change)


BROKEN_TABLES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:900]),
    "empty": lambda path: path.write_bytes(b""),
    "scrambled": lambda path: path.write_bytes(b"PAR1" + bytes(1500) + path.read_bytes()[1504:]),
    "foreign": rewrite(lambda _: pa.table({"city": ["Oslo"]})),
    "foreign with a rank": rewrite(lambda _: pa.table({"rank": [1, 2], "team": ["a", "b"]})),
    "foreign with a host": rewrite(lambda _: pa.table({"host": ["a"]})),
    "of other types": rewrite(lambda _: pa.table({"rank": ["first"], "step": [0.5]})),
    "with no ranks": with_column("rank", None),
    "with negative steps": with_column("step", -7),
}


def everything(cli, run, tmp_path):
    """Every output works, and the JSON is returned."""
    for name in ("out.txt", "out.html"):
        assert cli("report", run, "-o", tmp_path / name).code == 0
    assert cli("export", run, "-o", tmp_path / "trace.json").code == 0
    assert len(stallscope.load(run).steps)
    return cli("report", run, "-f", "json").json["trials"][0]


@pytest.mark.parametrize("damage", BROKEN_TABLES)
def test_a_damaged_rank_file_is_named_and_the_rest_is_reported(cli, one_trial, copy_of, tmp_path, damage):
    run = copy_of(one_trial)
    for table, rank in (("steps", 2), ("collectives", 3), ("batches", 4)):
        BROKEN_TABLES[damage](run / TRIAL / table / f"rank-0000{rank}.parquet")
    trial = everything(cli, run, tmp_path)
    notes = " ".join(trial["notes"])
    assert all(name in notes for name in ("steps/rank-00002", "collectives/rank-00003", "batches/rank-00004"))
    assert "missing for rank 2 of 12" in notes
    assert (trial["verdict"]["cause"], trial["verdict"]["rank"], trial["steps"]) == ("disk_io", 9, 30)
    assert "missing or damaged" in (tmp_path / "out.txt").read_text()


@pytest.mark.parametrize("name", ["steps/*.parquet", "collectives/*.parquet", "batches/*.parquet", "ranks/*.json"])
def test_a_missing_rank_file_is_named(cli, one_trial, copy_of, tmp_path, name):
    run = copy_of(one_trial)
    (run / TRIAL / name.replace("*", "rank-00005")).unlink()
    trial = everything(cli, run, tmp_path)
    assert "missing for rank 5" in " ".join(trial["notes"])
    assert (trial["verdict"]["cause"], trial["verdict"]["rank"]) == ("disk_io", 9)


def test_without_the_slow_ranks_file_its_peers_waiting_is_not_called_network(cli, one_trial, copy_of):
    run = copy_of(one_trial)
    for path in (run / TRIAL).glob("*/rank-00009.*"):
        path.unlink()
    assert "Verdict: cannot tell" in cli("report", run).out


@pytest.mark.parametrize(
    "text", ["", '{"rank": 1, "hos', "[]", "{}", '{"rank": "one", "host": 1}', '{"rank": 1, "loaders": 3}', "\xff\x00"]
)
def test_a_damaged_record_is_named(cli, one_trial, copy_of, tmp_path, text):
    run = copy_of(one_trial)
    for name in ("ranks/rank-00001.json", "machines/host-made-up-000.json", "samples/host-made-up-000.parquet"):
        (run / TRIAL / name).write_text(text, encoding="latin-1")
    trial = everything(cli, run, tmp_path)
    assert all(name in " ".join(trial["notes"]) for name in ("ranks/rank-00001", "machines/host-", "samples/host-"))
    assert trial["verdict"]["rank"] == 9


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_a_bit(path):
    """In the middle of a page of values, where nothing but the checksum can tell."""
    metadata = pq.read_metadata(path)
    chunk = metadata.row_group(0).column(metadata.schema.names.index("forward_ns"))
    content = bytearray(path.read_bytes())
    content[chunk.data_page_offset + chunk.total_compressed_size * 2 // 3] ^= 1
    path.write_bytes(content)


def copied(path):
    copy = path.with_stem(f"{path.stem} copy")
    shutil.copytree(path, copy) if path.is_dir() else shutil.copy(path, copy)


@pytest.mark.parametrize(
    ("name", "damage", "told"),
    [
        ("", copied, "trials/c00-r0 copy is left out"),
        ("steps/rank-00002.parquet", copied, "steps/rank-00002 copy.parquet"),
        ("ranks/rank-00002.json", copied, "ranks/rank-00002 copy.json"),
        ("batches", shutil.rmtree, "batches/ are missing for ranks 0-11"),
        ("steps/rank-00002.parquet", rewrite(lambda table: table[:20]), "after step 19 are missing for rank 2,"),
        ("batches/rank-00002.parquet", rewrite(lambda table: table[:20]), "batches/ are missing for rank 2,"),
        ("steps/rank-00002.parquet", with_column("step", 2**31 - 1), "steps/rank-00002.parquet"),
        ("steps/rank-00002.parquet", flip_a_bit, "steps/rank-00002.parquet"),
        ("ranks/rank-00002.json", partial(edit, loaders=None), "got `null` - at `$.loaders`"),
        ("ranks/rank-00002.json", partial(edit, world_size=10**9), "1000000000 is out of range - at `$.world_size`"),
        ("ranks/rank-00002.json", partial(edit, startup_ns={"import": "long"}), "`$.startup_ns"),
        ("trial.json", partial(edit, ranks=10**9), "1000000000 is out of range - at `$.ranks`"),
        ("trial.json", partial(edit, config="other"), "run.json has no config other"),
    ],
)
def test_no_damage_goes_unnamed(one_trial, copy_of, name, damage, told):
    run = copy_of(one_trial)
    damage(run / TRIAL / name)
    report = build_report(run)
    assert len(report["trials"]) <= 1
    assert told in " ".join(note for each in (report, *report["trials"]) for note in each["notes"])


def test_a_deleted_trial_is_named(three_configs, copy_of):
    run = copy_of(three_configs)
    assert load_run(run).notes == []
    shutil.rmtree(run / "trials/c01-r1")
    assert load_run(run).notes[0].endswith("deleted: c01-r1.")
    edit(run / "run.json", plan={"trials": [{"id": "c00-r0"}, {"id": "c02-r3"}]})
    assert load_run(run).notes[0].endswith("deleted: c02-r3.")


def test_keys_of_a_later_release_are_kept(one_trial, copy_of):
    run = copy_of(one_trial)
    edit(run / TRIAL / "ranks/rank-00000.json", later={"offset": -1})
    trial = load_run(run).trials[0]
    assert (trial.ranks[0]["later"], trial.notes) == ({"offset": -1}, [])


def test_a_trial_with_no_record_is_left_out(cli, three_configs, copy_of):
    run = copy_of(three_configs)
    (run / "trials/c01-r0/trial.json").write_text("{")
    for trial in run.glob("trials/c02-*"):
        shutil.rmtree(trial)
    words = cli("report", run).words
    assert all(text in words for text in ("c01-r0 is left out", "Not run: c02", "Best config: c01"))


@pytest.mark.parametrize("gone", ["trials", f"{TRIAL}/steps", f"{TRIAL}/ranks", f"{TRIAL}/collectives"])
def test_a_run_that_has_lost_a_whole_folder_still_reports(cli, one_trial, copy_of, gone):
    run = copy_of(one_trial)
    shutil.rmtree(run / gone)
    for name in ("text", "json", "html", "markdown", "csv"):
        done = cli("report", run, "-f", name)
        assert done.code == 0
        assert "Cannot tell" in done.out or (gone.endswith(("ranks", "collectives")) and "disk_io" in done.out)
    assert len(stallscope.load(run).configs) == 1


@pytest.mark.parametrize("command", [["report"], ["export", "-o", "-"], ["compare", "."]])
def test_a_newer_format_is_refused_by_name(cli, tmp_path, command):
    (tmp_path / "run.json").write_text(json.dumps({"format": 7, "something": "new"}))
    done = cli(command[0], tmp_path, *command[1:])
    assert (done.code, done.out) == (2, "")
    assert f"{tmp_path} has format 7" in done.err


@pytest.mark.parametrize(("name", "message"), [("absent", "does not exist"), (".", "is not a run folder")])
def test_what_is_no_run_folder_is_refused(cli, tmp_path, name, message):
    done = cli("report", tmp_path / name)
    assert done.code == 2
    assert message in done.err
