"""stallscope run"""

from .options import Detach, MaxTime, ScriptOptions, Tolerance, TrialOptions, stopping
from .running import dispatch


def run(
    script: ScriptOptions,
    trials: TrialOptions,
    max_time: MaxTime = None,
    tolerance: Tolerance = None,
    detach: Detach = False,
) -> None:
    """Run a training script as repeated trials of one config, and say where each step's time goes."""
    target = trials.target(detach)
    dispatch(stopping(script.plan(trials, local=target is None), max_time, tolerance), trials, target, detach)
