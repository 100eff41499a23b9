import pytest

from stallscope.analysis.advice.edits import Script

MORE = {"loader.num_workers": 4, "loader.persistent_workers": True}


def edit(tmp_path, source, changes, line=1, encoding="utf-8"):
    script = tmp_path / "train.py"
    script.write_bytes(source.encode(encoding))
    site = {"site": {"file": str(script), "line": line}}
    (found,) = Script([site] * 2, [site], str(script)).edits(changes)
    return found


@pytest.mark.parametrize(
    ("old", "changes", "new"),
    [
        ("x = DataLoader(d)  # é", MORE, "x = DataLoader(d, num_workers=4, persistent_workers=True)  # é"),
        (
            "é = data.DataLoader(d, num_workers=(a.n))",
            {"loader.num_workers": 2},
            "é = data.DataLoader(d, num_workers=2)",
        ),
        ("DataLoader(d, 8, False, None, None, 0)", {"loader.num_workers": 2}, "DataLoader(d, 8, False, None, None, 2)"),
        ("DataLoader((d))", {"memory.pin": True}, "DataLoader((d), pin_memory=True)"),
        (
            "x = DataLoader(\n    d,\n    num_workers=0,  # none\n)",
            MORE,
            "x = DataLoader(\n    d,\n    num_workers=4,\n    persistent_workers=True,  # none\n)",
        ),
        (
            "DataLoader(d, prefetch_factor=4, num_workers=8, persistent_workers=True)",
            {"loader.num_workers": 0},
            "DataLoader(d, num_workers=0)",
        ),
        ("m = DDP(Net().to(d))", {"network.bucket_size": "5MiB"}, "m = DDP(Net().to(d), bucket_cap_mb=5)"),
        ("torch.set_num_threads(os.cpu_count())", {"cpu.threads": 1}, "torch.set_num_threads(1)"),
    ],
)
def test_the_call_is_rewritten_and_the_rest_of_its_lines_are_kept(tmp_path, old, changes, new):
    found = edit(tmp_path, f"import torch\n{old}\nprint()\n", changes, line=2)
    assert (found.line, found.old, found.new) == (2, old, new)


def test_a_file_with_a_byte_order_mark_and_windows_line_ends_gives_the_same_edit(tmp_path):
    found = edit(tmp_path, "DataLoader(d)\r\nprint()\r\n", {"memory.pin": True}, encoding="utf-8-sig")
    assert found.new == "DataLoader(d, pin_memory=True)"


@pytest.mark.parametrize("source", ["DataLoader(d, **options)", "trainer.train()", "not python ("])
def test_a_line_that_cannot_be_rewritten_safely_is_only_pointed_at(tmp_path, source):
    found = edit(tmp_path, source, MORE)
    assert found.new is None and found.line == 1
    assert "num_workers=4, persistent_workers=True" in found.summary


def test_threads_that_the_script_does_not_set_are_set_in_its_environment(tmp_path):
    assert "OMP_NUM_THREADS=2" in edit(tmp_path, "pass", {"cpu.threads": 2}).summary
