"""What a script's file operations do to the user's working folder."""

import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest

from stallscope.launcher import view
from stallscope.launcher.messages import View

FILES = ["last.pt", "log.txt", "out/last.pt", "out/deep/notes.txt", "data/shard.bin", "../above.txt", "named/last.pt"]
GUARDED = """
import gzip, os, pickle, shutil, sys
from pathlib import Path
from stallscope.launcher.guard import Guard
view = pickle.load(sys.stdin.buffer)
os.chdir(view.root + view.workdir)
Guard(view).install()
real = Path(view.workdir)
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def scratch(tmp_path):
    work = tmp_path / "user" / "work"
    for name in FILES:
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text("old")
    (tmp_path / "scratch").mkdir()
    root = view.new_root(tmp_path / "scratch", str(work))
    found = View(root, str(work), [str(work / "data")], [str(work / "named")], time.time_ns() + 10**9)
    view.reset(found)
    return found


def run(scratch, code):
    done = subprocess.run([sys.executable, "-c", GUARDED + code], input=pickle.dumps(scratch), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize(
    "code",
    [
        "Path('last.pt').write_text('new'); assert Path('last.pt').read_text() == 'new'",
        "open('log.txt', 'a').write('er'); assert open('log.txt').read() == 'older'",
        "open(file='out/deep/notes.txt', mode='r+').write('c'); assert open('out/deep/notes.txt').read() == 'cld'",
        "gzip.open(b'out/new.gz', 'wb').close(); assert sorted(os.listdir('out')) == ['deep', 'last.pt', 'new.gz']",
        "os.write(os.open('out/last.pt', os.O_WRONLY | os.O_TRUNC), b'x'); assert open('out/last.pt').read() == 'x'",
        "open('out/t', 'w').close(); os.replace('out/t', 'out/last.pt'); assert open('out/last.pt').read() == ''",
        "os.rename('last.pt', 'old.pt'); open('old.pt', 'w').close(); assert not os.path.exists('last.pt')",
        "Path('out/last.pt').unlink(); assert not os.path.exists('out/last.pt')",
        "shutil.rmtree('out'); os.makedirs('out/deep'); assert os.listdir('out/deep') == []",
        "os.makedirs('out/deep/er', exist_ok=True); shutil.copy('log.txt', 'out/last.pt')",
        "os.chdir('out'); open('new.txt', 'w').close(); open('../../above.txt', 'w').close()",
        "(real / 'last.pt').write_text('new'); os.remove(real / 'out/last.pt')",
        "Path('out/last.pt').resolve().write_text('new'); os.replace(real / 'last.pt', 'moved.pt')",
        "assert type('Holder', (), {'opener': open})().opener('log.txt').read() == 'old'; pickle.dumps(open)",
    ],
)
def test_the_script_sees_its_change_and_the_user_does_not(scratch, code):
    user = Path(scratch.workdir).parent
    before = contents(user)
    run(scratch, code)
    assert contents(user) == before
    view.reset(scratch)
    assert view.written(scratch) == []
    assert [Path(scratch.root + scratch.workdir, name).read_text() for name in FILES] == ["old"] * len(FILES)


def test_absolute_paths_and_the_data_set_are_written_in_place(scratch):
    paths = "real / 'new.pt', real / 'log.txt', real / 'named/last.pt', Path('data/index')"
    run(scratch, f"for path in {paths}: path.write_text('new')")
    written = [Path(scratch.workdir, name).read_text() for name in ("new.pt", "log.txt", "named/last.pt", "data/index")]
    assert written == ["new"] * 4


def test_nothing_is_copied_for_reading_nor_a_large_file_for_update(scratch):
    with open(Path(scratch.workdir, "tokens.npy"), "wb") as large:
        large.truncate(view.MAX_COPY_BYTES + 1)
    view.reset(scratch)
    run(scratch, "open('tokens.npy', 'r+b').read(1); open('data/shard.bin', 'r+b').read(); open('out/last.pt').read()")
    assert view.written(scratch) == []
