import pytest

from stallscope.orchestrator.node.mentions import command_scripts, words_in_scripts
from stallscope.settings.program import ignores_arguments

SCRIPT = """#!/bin/bash
# it's not /commented
ROOT=${ROOT:-/scratch}
OUT="$ROOT/my run"
torchrun src/train.py \\
    --out "$OUT" --cache ${UNKNOWN}/lib --logs $HOME/logs; echo
"""


def test_a_shell_scripts_paths_are_found_through_its_variables(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/train.py").touch()
    (tmp_path / "train.sh").write_text(SCRIPT)
    words = words_in_scripts(["bash", "train.sh"], str(tmp_path), {"HOME": "/home/me"})
    assert [word for word in words if word.startswith("/")] == ["/scratch/my run", "/home/me/logs"]
    assert command_scripts(words, str(tmp_path)) == [tmp_path / "src/train.py"]


@pytest.mark.parametrize(
    ("text", "ignores"),
    [
        ("python train.py", True),
        ('# "$@"\nsource venv/bin/activate\npython train.py', True),
        ('python train.py "$@"', False),
        ("python train.py --size ${2:-8}", False),
        (". utils/parse_options.sh\npython train.py", False),
    ],
)
def test_a_shell_script_that_ignores_its_arguments_is_known(tmp_path, text, ignores):
    (tmp_path / "train.sh").write_text(f"#!/usr/bin/env bash\n{text}\n")
    for command in (["./train.sh"], ["bash", "-eo", "pipefail", "train.sh"], ["sh", "-ec", text]):
        assert ignores_arguments(command, str(tmp_path)) == ignores
    assert not ignores_arguments(["python", "train.py"], str(tmp_path))
