"""The options that name a cluster, and running a plan there."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stallscope.errors import InputError
from stallscope.units import parse_duration

from .running import run_folder

if TYPE_CHECKING:
    from stallscope.orchestrator.cluster.target import Target
    from stallscope.orchestrator.sweep.plan import Plan

Address = Annotated[
    str | None,
    typer.Option(metavar="ADDR", help="A Ray cluster: its dashboard (http://HOST:8265) or head (HOST:6379)."),
]
Cluster = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The file that `ray up` started a cluster from. Reached over SSH.")
]
Detach = Annotated[bool, typer.Option("--detach", help="Submit, print the job's id and return. See `stallscope jobs`.")]
Wait = Annotated[str | None, typer.Option(metavar="DURATION", help="How long to wait for nodes to join, such as 10m.")]


class Format(StrEnum):
    text = "text"
    json = "json"


TextOrJson = Annotated[Format, typer.Option("--format", help="How to print the result.")]


def wait_seconds(wait: str | None) -> float | None:
    try:
        return None if wait is None else 0 if wait.strip() in ("0", "0s") else parse_duration(wait)
    except InputError as error:
        raise InputError(f"--wait: {error}") from None


def target_of(address: str | None, cluster: Path | None, detach: bool, wait: str | None) -> "Target | None":
    if address is None and cluster is None:
        if detach or wait is not None:
            raise InputError(f"{'--detach' if detach else '--wait'} needs a cluster. Add --cluster or --address.")
        return None
    from stallscope.orchestrator.cluster.target import Target

    return Target.of(address, cluster)


def submit(
    target: "Target", plan: "Plan", out: Path | None, dry_run: bool, detach: bool, wait: str | None, **how: bool
) -> None:
    from stallscope.orchestrator.cluster.cost import gpu_hours
    from stallscope.orchestrator.cluster.submit import Options, detach_on, run_on
    from stallscope.orchestrator.run.progress import say
    from stallscope.orchestrator.sweep.plan import describe
    from stallscope.store.layout import RunFolder

    options = Options(**how, wait_s=wait_seconds(wait))
    if dry_run:
        print(describe(plan), gpu_hours(plan), sep="\n\n")
        return
    for note in plan.notes:
        say(f"note: {note}")
    out = run_folder(out, plan.name, options.resume)
    if detach:
        job_id = detach_on(target, plan, out, options)
        say(f"Next: stallscope jobs status {job_id}, and `stallscope jobs fetch {job_id}` to fill {out}.")
        print(job_id)
        return
    exit_code = run_on(target, plan, out, options)
    if exit_code != InputError.exit_code and (trials := RunFolder(out).trials()):
        from .output import show_run

        say(f"{out} holds {len(trials)} of {len(plan.trials)} trials")
        show_run(out)
    raise typer.Exit(exit_code)
