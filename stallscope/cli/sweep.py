"""stallscope sweep"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from .options import Detach, TrialOptions
from .running import dispatch


def sweep(
    file: Annotated[Path, typer.Argument(metavar="SWEEP.yaml", help="The script, and the settings to vary.")],
    trials: TrialOptions,
    detach: Detach = False,
) -> None:
    """Run the configs of a sweep file as interleaved trials, and compare each with the baseline by cause."""
    from stallscope.orchestrator.sweep.reader import plan_from_file

    target = trials.target(detach)
    plan = plan_from_file(file, trials.settings(), local=target is None)
    dispatch(replace(plan, timeout_s=trials.timeout_s() or plan.timeout_s), trials, target, detach)
