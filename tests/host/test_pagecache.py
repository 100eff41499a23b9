import os
import subprocess
import sys
import tempfile

import pytest

from stallscope.host import pagecache


@pytest.fixture
def data(tmp_path):
    """Freshly written, so its pages are dirty."""
    (tmp_path / "data" / "a").mkdir(parents=True)
    for index in range(40):
        (tmp_path / "data" / "a" / f"{index}.bin").write_bytes(os.urandom(50_000))
    if not os.major(tmp_path.stat().st_dev) and pagecache.prepare([tmp_path], "cold"):
        pytest.skip("the temporary folder lives in memory")
    return tmp_path / "data"


def bytes_from_storage(folder):
    def counter():
        with open("/proc/self/io") as io:
            return int(next(line for line in io if line.startswith("read_bytes")).split()[1])

    before = counter()
    for file in folder.rglob("*.bin"):
        file.read_bytes()
    return counter() - before


@pytest.mark.parametrize(("state", "share"), [("cold", 0), ("25%", 0.25), ("warm", 1)])
def test_reading_the_data_goes_to_storage_for_the_share_that_is_not_cached(data, state, share):
    pagecache.prepare([data], "cold" if share else None)
    assert pagecache.prepare([data], state) == pytest.approx(share, abs=0.03)
    assert bytes_from_storage(data) / 2e6 == pytest.approx(1 - share, abs=0.1)


def test_one_large_file_can_be_half_cached(data):
    (data / "tokens").write_bytes(bytes(32 * 2**20))
    assert pagecache.prepare([data / "tokens"], "50%") == pytest.approx(0.5, abs=0.05)


def test_no_state_only_measures_and_other_files_stay_cached(data):
    pagecache.prepare([data], "warm")
    pagecache.prepare([data / "a" / "0.bin"], "cold")
    assert pagecache.prepare([data], None) == pagecache.prepare([data], None) == pytest.approx(39 / 40)


def test_links_are_followed_and_loops_pipes_and_empty_files_do_no_harm(data, tmp_path):
    view = tmp_path / "view"
    view.mkdir()
    for name, target in {"real": data, "loop": view, "broken": tmp_path / "gone"}.items():
        (view / name).symlink_to(target)
    os.mkfifo(view / "pipe")
    (view / "empty").touch()
    pagecache.prepare([view], "cold")
    assert pagecache.prepare([data], None) == 0


def test_data_in_memory_cannot_be_made_cold_and_the_effect_says_so():
    with tempfile.NamedTemporaryFile(dir="/dev/shm", buffering=0) as file:
        file.write(bytes(100_000))
        effect = pagecache.effect("cold", [0.0, pagecache.prepare([file.name], "cold")])
    assert not effect["applied"] and "100% of the data" in effect["note"] and "tmpfs" in effect["note"]


def test_no_files_means_not_measured(tmp_path):
    assert pagecache.prepare([tmp_path, tmp_path / "missing"], "warm") is None
    assert not pagecache.effect("warm", [None])["applied"]
    assert pagecache.effect("warm", [None, 0.99])["applied"]


@pytest.mark.parametrize(("state", "share"), [("cold", 0), ("50%", 0.5), ("warm", 1)])
def test_the_state_is_measured_where_the_kernel_hides_it(data, state, share):
    """As from a user who may not write the data, or a root without capabilities."""
    if os.geteuid():
        pytest.skip("needs root, to give the files to another user")
    for file in data.rglob("*.bin"):
        os.chown(file, 1234, 1234)
    code = f"from stallscope.host import pagecache; print(pagecache.prepare([{str(data)!r}], {state!r}))"
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", sys.executable, "-c", code]
    assert float(subprocess.check_output(powerless)) == pytest.approx(share, abs=0.06)
    assert pagecache.prepare([data], None) == pytest.approx(share, abs=0.03)


def test_a_large_data_set_is_listed_only_for_a_cache_setting_and_only_once(data, monkeypatch):
    listed, files_under = [], pagecache._files_under
    monkeypatch.setattr(pagecache, "_MEASURED_FILES", 10)
    monkeypatch.setattr(pagecache, "_files_under", lambda path: (listed.append(f) or f for f in files_under(path)))
    assert [pagecache.prepare([data], None) for _ in range(2)] == [None, None] and len(listed) == 11
    assert [pagecache.prepare([data], state) for state in ("warm", "cold")] == [1, 0] and len(listed) == 11 + 40
