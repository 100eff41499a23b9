"""The report on a run folder, as plain data. Every output format is drawn from it."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from stallscope.schema import FORMAT

from ..attribution.budget import Budget, budget_of
from ..comparison.ranking import add_differences, best_config
from ..data.trial import Run, StoredTrial, load_run
from ..predict.gains import Gains, order_by_gain
from ..studies import studies_of
from .configs import config_entry
from .trials import Entry, trial_entry


def build_report(path: Path | str) -> Entry:
    return report_on(load_run(Path(path)))


def report_on(run: Run, observe: Callable[[StoredTrial, Budget], None] | None = None) -> Entry:
    """`observe` sees each trial's budget, which is too large to keep."""
    gains = Gains(run)

    def entry_of(trial: StoredTrial) -> Entry:
        budget = budget_of(trial)
        if budget and observe:
            observe(trial, budget)
        entry = trial_entry(trial, budget)
        gains.add_to(entry, trial, budget)
        return entry

    trials = [entry_of(trial) for trial in run.trials]
    by_config: dict[str, list[Entry]] = defaultdict(list)
    for trial in trials:
        by_config[trial["config"]].append(trial)
    configs = [config_entry(config, by_config[config["id"]]) for config in run.record["configs"]]
    for config in configs:
        order_by_gain(config["findings"])
    add_differences(configs, by_config)
    return {
        "format": FORMAT,
        "source": run.record.get("source"),
        "script": run.record.get("script"),
        "args": run.record.get("args", []),
        "trials": trials,
        "configs": configs,
        "best": best_config(configs, by_config),
        "studies": studies_of(configs, by_config),
        "notes": run.notes,
    }
