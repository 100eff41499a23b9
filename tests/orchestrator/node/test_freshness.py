import pytest

from stallscope.orchestrator.node.freshness import why_fresh

SETS = "import os\nos.environ['OMP_NUM_THREADS'] = '4'\n"


def reason(folder, files, script="train.py"):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    module = not script.endswith(".py")
    return why_fresh(script if module else str(folder / script), module, [folder], {"torch", "profile", "sys"})


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"train.py": SETS + "import torch"}, "train.py:2"),
        ({"train.py": "from os import environ\nenviron.setdefault('A', '1')\nimport torch"}, "train.py:2"),
        ({"train.py": "import os\nos.sched_setaffinity(0, {0})\nimport torch"}, "train.py:2"),
        ({"train.py": "import setup\nimport torch", "setup.py": SETS}, "setup.py:2"),
        ({"train.py": "from lib import a", "lib/__init__.py": "from . import env", "lib/env.py": SETS}, "env.py:2"),
        ({"train.py": "def main():\n    import torch\n" + SETS + "main()"}, "train.py:4"),
        ({"train.py": "if TYPE_CHECKING:\n    import torch\n" + SETS}, "train.py:4"),
        ({"train.py": "from dotenv import load_dotenv\nimport torch"}, "dotenv"),
        ({"train.py": "import torch, os\nos.environ['TORCHINDUCTOR_MAX_AUTOTUNE'] = '1'"}, "TORCHINDUCTOR"),
        ({"train.py": "import torch", "profile.py": ""}, "profile.py"),
    ],
)
def test_a_script_that_a_fork_would_change_gets_a_fresh_interpreter(tmp_path, files, words):
    assert words in reason(tmp_path, files)


@pytest.mark.parametrize(
    "files",
    [
        {"train.py": "import torch\n" + SETS},
        {"train.py": "import os\nrank = os.environ['RANK']\nos.environ.get('A')\nimport torch"},
        {"train.py": "import model\n" + SETS, "model.py": "import train\nfrom torch import nn"},
        {"train.py": "import torch", "sys.py": "", "profile/notes.txt": ""},
        {"train.py": "this is not Python"},
    ],
)
def test_an_ordinary_script_is_forked(tmp_path, files):
    assert reason(tmp_path, files) is None


def test_a_module_is_read_from_its_package_down(tmp_path):
    files = {"app/__init__.py": "", "app/__main__.py": SETS, "app/train.py": "import torch"}
    assert "__main__.py:2" in reason(tmp_path, files, "app")
    assert reason(tmp_path, files, "app.train") is None
