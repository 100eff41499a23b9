"""`stallscope jobs`: sweeps that were submitted to a cluster."""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stallscope.errors import InputError, StallscopeError

from .options import Address, Cluster, Format, TextOrJson

if TYPE_CHECKING:
    from ray.job_submission import JobDetails

    from stallscope.orchestrator.cluster.jobs import Jobs

app = typer.Typer(
    help="Pick up sweeps that were submitted to a cluster. With no --address or --cluster, it is the one they went to.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
JobId = Annotated[str, typer.Argument(metavar="JOB", help="The id that the submission printed.")]


@contextmanager
def _cluster_of(job_id: str | None, address: str | None, cluster: Path | None) -> Iterator["Jobs"]:
    from stallscope.orchestrator.cluster import history, jobs
    from stallscope.orchestrator.cluster.target import Target

    if job_id is not None:
        jobs.check_id(job_id)
    target = Target.of(address, cluster)
    if target is None:
        if not (known := history.recall(job_id) or history.recall(None)):
            raise InputError("no job has been submitted from this machine. Give --address or --cluster.")
        target = known[0]
    with jobs.reach(target) as found:
        if found is None:
            raise jobs.no_dashboard(target)
        yield found


def _summary(job: "JobDetails") -> dict[str, Any]:
    about = job.metadata or {}
    return {
        "id": job.submission_id,
        "status": str(job.status).lower(),
        "name": about.get("name"),
        "trials": int(about.get("trials", 0)),
        "submitted": datetime.fromtimestamp((job.start_time or 0) // 1000).astimezone().isoformat(),
        "exit_code": job.driver_exit_code,
    }


def _table(jobs: list[dict[str, Any]]) -> str:
    keys = ("id", "status", "trials", "submitted", "name")
    rows = [keys, *([str(job[key]) for key in keys] for job in jobs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@app.command("list")
def list_jobs(address: Address = None, cluster: Cluster = None, style: TextOrJson = Format.text) -> None:
    """List the cluster's sweeps, oldest first."""
    with _cluster_of(None, address, cluster) as jobs:
        found = [_summary(job) for job in jobs.sweeps()]
    print(json.dumps({"jobs": found}, indent=1) if style is Format.json else _table(found))


@app.command()
def status(job: JobId, address: Address = None, cluster: Cluster = None, style: TextOrJson = Format.text) -> None:
    """Show whether a job is pending, running, succeeded, failed or stopped, and its latest progress."""
    with _cluster_of(job, address, cluster) as jobs:
        summary = _summary(jobs.get(job))
        latest = next((line for line in reversed(jobs.log(job)) if line[:1].strip()), "")
    print(
        json.dumps(summary | {"latest": latest}, indent=1) if style is Format.json else f"{_table([summary])}\n{latest}"
    )


@app.command()
def logs(
    job: JobId,
    address: Address = None,
    cluster: Cluster = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on until the job ends. Ctrl-C leaves it running.")
    ] = False,
) -> None:
    """Print a job's progress. The ranks' own logs are in the run folder."""
    with _cluster_of(job, address, cluster) as jobs:
        if follow:
            jobs.wait(job, lambda line: print(line, flush=True))
        else:
            jobs.get(job)
            print(*jobs.log(job), sep="\n")


@app.command()
def stop(job: JobId, address: Address = None, cluster: Cluster = None) -> None:
    """End a job and its ranks. Its finished trials can still be fetched."""
    with _cluster_of(job, address, cluster) as jobs:
        print(_table([_summary(jobs.stop(job))]))


@app.command()
def fetch(
    job: JobId,
    address: Address = None,
    cluster: Cluster = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: the --out of the submission.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="First follow the job until it ends.")] = False,
) -> None:
    """Bring a job's finished trials home. It may be repeated while the job runs."""
    from stallscope.orchestrator.cluster import history, home
    from stallscope.store.layout import RunFolder

    with _cluster_of(job, address, cluster) as jobs:
        known = history.recall(job)
        out = out or (known[1] if known else Path("runs", job))
        before = jobs.wait(job, lambda line: print(line, file=sys.stderr)) if wait else jobs.find(job)
        if not home.fetch(jobs, job, out):
            state = str((before or jobs.get(job)).status).lower()
            raise StallscopeError(f"the job {job} ({state}) has no run folder. `stallscope jobs logs {job}` says why.")
    planned = f" of {_summary(before)['trials']}" if before else ""
    running = " The job is still running." if before and not before.status.is_terminal() else ""
    print(f"{out} holds {len(RunFolder(out).trials())}{planned} trials.{running}")
    print(f"Next: stallscope report {shlex.quote(str(out))}")
