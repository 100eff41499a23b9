import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from benchmarks.synthetic import Job, write_run
from stallscope.cli.app import app
from stallscope.store.layout import RunFolder

SHARED = {
    "--hang-after",
    "--set",
    "--timeout",
    "--out",
    "--dry-run",
    "--resume",
    "--fresh",
    "--profile",
    "--address",
    "--cluster",
}
OF_A_SCRIPT = {"-m", "--nodes", "--ranks-per-node", "--steps", "--warmup", "--repeats", "--data"}
COMMANDS = typer.main.get_command(app).commands


def flags(command):
    return {flag for parameter in command.params for flag in parameter.opts}


def stallscope(*args):
    return subprocess.run([sys.executable, "-m", "stallscope", *map(str, args)], capture_output=True, text=True)


def test_each_command_has_its_groups_of_options():
    assert flags(COMMANDS["run"]) >= SHARED | OF_A_SCRIPT | {"--wait", "--detach"}
    assert flags(COMMANDS["tune"]) >= SHARED | OF_A_SCRIPT | {"--wait", "--max-trials", "--format"}
    assert flags(COMMANDS["sweep"]) >= SHARED | {"--wait", "--detach"}
    leaves = [leaf for command in COMMANDS.values() for leaf in getattr(command, "commands", {"": command}).values()]
    assert all("--verbose" in flags(leaf) for leaf in leaves)


@pytest.mark.parametrize("command", ["run", "tune"])
def test_shared_options_reach_the_plan_and_what_follows_the_script_is_its_own(command):
    options = ["--steps", "9", "--ranks-per-node", "3", "--set", "memory.pin=yes", "--timeout", "2min", "--dry-run"]
    shown = CliRunner().invoke(app, [command, *options, __file__, "--steps", "4", "--verbose"]).output
    for part in (".py --steps 4 --verbose", "9, of which 4", "120 s", "ranks_per_node=3", "memory.pin=true"):
        assert part in shown


def test_verbose_adds_an_errors_traceback_with_its_hidden_cause(tmp_path):
    quiet, loud = (stallscope("sweep", tmp_path / "gone.yaml", *flag) for flag in ([], ["--verbose"]))
    assert (quiet.returncode, loud.returncode, len(quiet.stderr.splitlines())) == (2, 2, 1)
    assert loud.stderr.endswith(quiet.stderr)
    assert "FileNotFoundError" in loud.stderr and "in plan_from_file" in loud.stderr and sys.executable in loud.stderr


def test_verbose_shows_a_failed_probes_traceback_once(tmp_path):
    run = RunFolder(write_run(tmp_path / "run", [Job()], 8, 2))
    for file in (trial.rank_record(1) for trial in run.trials()):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"tracebacks": ["Traceback: in a probe"]}))
    assert stallscope("report", run.path, "--verbose").stderr.count("Traceback: in a probe") == 1
