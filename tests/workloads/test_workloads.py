import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stallscope.workloads import digits, resnet34, storage, transformer


def losses(text):
    return [float(loss) for loss in re.findall(r"loss (\S+)", text)]


@pytest.fixture
def train(monkeypatch, capsys, tmp_path):
    """Run a workload in this process, and give its losses."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)

    def run(workload, flags):
        monkeypatch.setattr(sys, "argv", ["train", "--log-every=1", *flags.split()])
        workload.main()
        return losses(capsys.readouterr().out)

    yield run
    torch.set_num_threads(threads)


def test_two_ranks_under_torchrun_generate_one_data_set_and_share_its_samples(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    flags = "--samples 64 --width 4 --epochs 2 --workers 1 --log-every 1"
    command = [*torchrun, "--nproc-per-node=2", digits.__file__, *flags.split()]
    done = subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(losses(done.stdout)) == 2 * 64 // (2 * 8)
    assert len(list(tmp_path.glob("stallscope/digits-64/*/*.png"))) == 64


@pytest.mark.parametrize(
    ("workload", "flags"),
    [
        (digits, "--samples 10 --batch-size 10 --width 8 --lr 0.05 --epochs 60"),
        (resnet34, "--samples 17 --width 4 --image-size 32 --epochs 20"),
        (transformer, "--samples 64 --width 16 --layers 1 --seq-len 16 --vocab 16 --lr 0.01 --epochs 2"),
    ],
    ids=["digits", "resnet34", "transformer"],
)
def test_a_workload_learns_and_repeats_its_losses_under_data_parallel(train, workload, flags):
    first = train(workload, flags)
    assert min(first[-3:]) < 0.9 * first[0]
    assert train(workload, f"{flags} --parallel dp --max-steps 3") == pytest.approx(first[:3], rel=1e-2)


def test_the_resnet_has_the_published_number_of_parameters():
    with torch.device("meta"):
        assert sum(weight.numel() for weight in resnet34.build_model(classes=1000).parameters()) == 21_797_672


def test_a_mistyped_data_path_is_refused_unless_generating_is_asked_for(train, tmp_path):
    flags = f"--data {tmp_path / 'typo'} --samples 10 --epochs 0"
    with pytest.raises(SystemExit, match=r"does not exist.*--generate"):
        train(digits, flags)
    train(digits, f"{flags} --generate")
    assert len(digits.Digits(tmp_path / "typo")) == 10


def test_a_folder_is_generated_once_redone_after_a_kill_and_never_over_a_users_files(tmp_path):
    calls = []

    def generate(folder):
        calls.append(folder.name)
        (folder / "sample").touch()
        if len(calls) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        storage.generate_once(tmp_path / "set", generate)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: storage.generate_once(tmp_path / "set", generate), range(4)))
    storage.generate_once(tmp_path, generate)
    assert calls == ["set", "set"]
