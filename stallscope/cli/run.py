"""stallscope run"""

from .options import Detach, ScriptOptions, TrialOptions
from .running import dispatch


def run(script: ScriptOptions, trials: TrialOptions, detach: Detach = False) -> None:
    """Run a training script as repeated trials of one config, and say where each step's time goes."""
    target = trials.target(detach)
    dispatch(script.plan(trials, local=target is None), trials, target, detach)
