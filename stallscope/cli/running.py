"""What the commands that run trials share: their options, where the run goes, and what follows it."""

import glob
import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from stallscope.errors import InputError
from stallscope.units import parse_duration

if TYPE_CHECKING:
    from stallscope.orchestrator.sweep.plan import Plan

STEPS = 60
REPEATS = 3
THEN_THE_SCRIPTS_OWN = {"allow_interspersed_args": False}  # context settings: options end at SCRIPT

Script = Annotated[str, typer.Argument(metavar="SCRIPT", help="A script that runs under torchrun, unmodified.")]
Args = Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Everything after SCRIPT is the script's.")]
Module = Annotated[bool, typer.Option("-m", "--module", help="SCRIPT is a module's name, as with python -m.")]
Nodes = Annotated[int | None, typer.Option(metavar="N", help="Nodes.  [default: 1]")]
RanksPerNode = Annotated[int | None, typer.Option(metavar="N", help="Ranks on each node.  [default: its GPUs, or 1]")]
Steps = Annotated[int, typer.Option(metavar="N", help="Stop every rank after this many steps, warm-up included.")]
Warmup = Annotated[int | None, typer.Option(metavar="N", help="Steps that count as start-up.  [default: up to 5]")]
Repeats = Annotated[int, typer.Option(metavar="N", help="Trials of each config. Intervals come from repeats.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting for every trial.")]
Data = Annotated[list[Path] | None, typer.Option(metavar="PATH", help="The data set's files, for storage.cache.")]
Timeout = Annotated[
    str | None, typer.Option(metavar="DURATION", help="A trial with no step for this long has hung.  [default: 10min]")
]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder.  [default: runs/NAME-TIME]")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan, and run nothing.")]
Resume = Annotated[bool, typer.Option("--resume", help="Run only the trials that --out, or the latest run, lacks.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Start each rank in a new interpreter, not by a fork.")]
Profile = Annotated[bool, typer.Option("--profile", help="Also record with torch.profiler.")]


def check_script(script: str, module: bool) -> None:
    if module:
        if not all(part.isidentifier() for part in script.replace("-", "_").split(".")):
            raise InputError(f"-m takes a module's name, such as package.train, not {script!r}. For a file, drop -m.")
    elif not os.path.isfile(script):
        what = "is a folder" if os.path.isdir(script) else "does not exist"
        raise InputError(f"the script {script} {what}. Give the Python file that torchrun starts, or -m and a module.")


def data_paths(data: list[Path] | None) -> list[Path]:
    for path in data or []:
        if not path.expanduser().exists():
            raise InputError(f"--data {path} does not exist. Give the data set's files or folders.")
    return data or []


def timeout_seconds(timeout: str | None) -> float | None:
    try:
        return None if timeout is None else parse_duration(timeout)
    except InputError as error:
        raise InputError(f"--timeout: {error}") from None


def run_folder(out: Path | None, name: str, resume: bool = False) -> Path:
    if out is not None:
        return out.expanduser()
    if resume:
        ours = re.compile(re.escape(name) + r"-\d{8}-\d{6}(-\d+)?")
        found = (path for path in Path("runs").glob(f"{glob.escape(name)}-*") if ours.fullmatch(path.name))
        if latest := max(found, default=None):
            return latest
        raise InputError(f"--resume found no runs/{name}-* here. Give the run's folder with --out.")
    first = path = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    number = 1
    while path.exists():
        number += 1
        path = first.with_name(f"{first.name}-{number}")
    return path


def run_and_report(
    plan: "Plan", out: Path | None, *, resume: bool = False, fresh: bool = False, profile: bool = False
) -> NoReturn:
    from stallscope.orchestrator.run.driver import run_plan
    from stallscope.orchestrator.run.progress import say

    for note in plan.notes:
        say(f"note: {note}")
    outcome = run_plan(plan, run_folder(out, plan.name, resume), resume=resume, fresh=fresh, profile=profile)
    failed = f", {len(outcome.failed)} of them failed" if outcome.failed else ""
    say(f"{outcome.path} holds {len(plan.trials)} trial{'s' * (len(plan.trials) > 1)}{failed}")

    from .output import show_run

    show_run(outcome.path)
    raise typer.Exit(outcome.exit_code)
