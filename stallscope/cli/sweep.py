"""stallscope sweep"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from stallscope.settings import parse_assignments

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
) -> None:
    """Run the configs of a sweep file as interleaved trials, and compare each with the baseline by cause."""
    from stallscope.orchestrator.plan import describe, plan_from_file

    plan = plan_from_file(file, parse_assignments(assignments or []))
    plan = replace(plan, timeout_s=options.timeout_seconds(timeout) or plan.timeout_s)
    if dry_run:
        print(describe(plan))
        return
    options.run_and_report(plan, out, resume=resume, fresh=fresh, profile=profile)
