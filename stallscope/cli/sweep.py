"""stallscope sweep"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from stallscope.settings import parse_assignments

from . import remote
from . import running as options


def sweep(
    file: Annotated[Path, typer.Argument(metavar="SWEEP.yaml", help="The script, and the settings to vary.")],
    assignments: options.Set = None,
    timeout: options.Timeout = None,
    out: options.Out = None,
    dry_run: options.DryRun = False,
    resume: options.Resume = False,
    fresh: options.Fresh = False,
    profile: options.Profile = False,
    address: remote.Address = None,
    cluster: remote.Cluster = None,
    detach: remote.Detach = False,
    wait: remote.Wait = None,
) -> None:
    """Run the configs of a sweep file as interleaved trials, and compare each with the baseline by cause."""
    from stallscope.orchestrator.sweep.plan import describe, plan_from_file

    target = remote.target_of(address, cluster, detach, wait)
    plan = plan_from_file(file, parse_assignments(assignments or []), local=target is None)
    plan = replace(plan, timeout_s=options.timeout_seconds(timeout) or plan.timeout_s)
    if target:
        remote.submit(target, plan, out, dry_run, detach, wait, resume=resume, fresh=fresh, profile=profile)
    elif dry_run:
        print(describe(plan))
    else:
        options.run_and_report(plan, out, resume=resume, fresh=fresh, profile=profile)
