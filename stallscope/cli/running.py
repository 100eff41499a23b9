"""What becomes of a plan: where its run folder goes, where it runs, and the report that follows."""

import atexit
import contextlib
import glob
import itertools
import logging
import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from stallscope.errors import InputError

from .options import TrialOptions, wait_seconds
from .output import show_run

if TYPE_CHECKING:
    from stallscope.orchestrator.cluster.target import Target
    from stallscope.orchestrator.sweep.plan import Plan

_log = logging.getLogger(__name__)


def run_folder(out: Path | None, name: str, resume: bool = False) -> Path:
    """`out`; or else the latest runs/NAME-TIME to resume, or a new one, made at once so that no other run takes it."""
    if out is not None:
        return out.expanduser()
    if resume:
        ours = re.compile(re.escape(name) + r"-\d{8}-\d{6}(-\d+)?")
        found = (path for path in Path("runs").glob(f"{glob.escape(name)}-*") if ours.fullmatch(path.name))
        if latest := max((path for path in found if any(path.glob("*"))), default=None):
            return latest
        raise InputError(f"--resume found no runs/{name}-* here. Give the run's folder with --out.")
    stem, runs_existed = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}", os.path.lexists("runs")
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir(parents=True)
            break
        except OSError as error:
            if not (isinstance(error, FileExistsError) and os.path.lexists(path)):
                raise InputError(f"cannot create the run folder {path}: {error.strerror}. Give --out.") from None
    atexit.register(_remove_if_empty, path.absolute(), *([] if runs_existed else [path.absolute().parent]))
    return path


def _remove_if_empty(*folders: Path) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


def dispatch(plan: "Plan", trials: TrialOptions, target: "Target | None" = None, detach: bool = False) -> None:
    """Describe the plan, or run it here or on `target` and print its report. Exits with the run's exit code."""
    from stallscope.orchestrator.cluster.cost import gpu_hours
    from stallscope.orchestrator.progress import say
    from stallscope.orchestrator.sweep.redaction import dry_run_text

    wait_s = wait_seconds(trials.wait)
    if target:
        target.check_size(plan)
    if trials.dry_run:
        print(dry_run_text(plan) + (f"\n\n{gpu_hours(plan)}" if target else ""))
        return
    for note in plan.notes:
        say(f"note: {note}")
    out = run_folder(trials.out, plan.name, trials.resume)
    _log.debug("%d trials from %s into %s, on %s", len(plan.trials), plan.workdir, out, target or "this machine")
    raise typer.Exit(_submit(plan, out, trials, target, wait_s, detach) if target else _run_here(plan, out, trials))


def _run_here(plan: "Plan", out: Path, trials: TrialOptions) -> int:
    from stallscope.orchestrator.progress import say
    from stallscope.orchestrator.run.driver import run_plan

    outcome = run_plan(plan, out, resume=trials.resume, fresh=trials.fresh, profile=trials.profile)
    failed = f", {len(outcome.failed)} of them failed" if outcome.failed else ""
    count = len(outcome.ok) + len(outcome.failed)
    say(f"{out} holds {count} trial{'s' * (count > 1)}{failed}")
    show_run(out)
    return outcome.exit_code


def _submit(plan: "Plan", out: Path, trials: TrialOptions, target: "Target", wait_s: float | None, detach: bool) -> int:
    from stallscope.orchestrator.cluster.submit import Options, detach_on, run_on
    from stallscope.orchestrator.progress import say
    from stallscope.store.layout import RunFolder

    options = Options(resume=trials.resume, fresh=trials.fresh, profile=trials.profile, wait_s=wait_s)
    if detach:
        job_id = detach_on(target, plan, out, options)
        say(f"Next: stallscope jobs status {job_id}, and `stallscope jobs fetch {job_id}` to fill {out}.")
        print(job_id)
        return 0
    exit_code = run_on(target, plan, out, options)
    if exit_code != InputError.exit_code and (stored := RunFolder(out).trials()):
        say(f"{out} holds {len(stored)}{f' of {len(plan.trials)}' * (not plan.auto_repeats)} trials")
        show_run(out)
    return exit_code
