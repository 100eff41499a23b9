"""Compares one config of a run with one of another run."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stallscope.errors import InputError
from stallscope.schema import CAUSES, FORMAT

from ..attribution.budget import budget_of
from ..comparison import statistics
from ..comparison.difference import basis, change_between, costs, difference
from ..data.trial import load_run
from .configs import config_entry, usable
from .trials import Entry, trial_entry

Reader = Callable[[Entry], Iterable[object]]
_HARDWARE = {
    "cpu_model": "CPU",
    "logical_cores": "number of cores",
    "allowed_cores": "number of cores allowed",
    "cpu_quota": "CPU quota",
}


class Side(NamedTuple):
    config: Entry
    trials: list[Entry]
    source: str
    warnings: list[str]


def compare_runs(
    base: Path | str, new: Path | str, base_config: str | None = None, new_config: str | None = None
) -> Entry:
    """Without a config's id, a run stands for its baseline."""
    before, after = _side(Path(base), base_config, "--base-config"), _side(Path(new), new_config, "--new-config")
    return {
        "format": FORMAT,
        **judged(before.config, after.config, before.trials, after.trials),
        "base": {"path": str(base), **before.config},
        "new": {"path": str(new), **after.config},
        "warnings": [*before.warnings, *after.warnings, *_unlike(before, after)],
    }


def judged(base: Entry, new: Entry, base_trials: list[Entry], new_trials: list[Entry]) -> Entry:
    """The difference between two configs. It is significant if the steps show it, or else if the causes do."""
    change = change_between(base, new, base_trials, new_trials)
    (significant,) = statistics.significant([change])
    per = basis(base, new)
    if significant is False and statistics.shifted_by_cause(_causes(base_trials, per), _causes(new_trials, per)):
        entry = difference(base, new, change, True)
        return entry | {"summary": entry["summary"] + " The steps are noisy, but the change by cause is steady."}
    return difference(base, new, change, significant)


def _causes(trials: list[Entry], per: str) -> np.ndarray:
    shares = [[(trial["budget_ms"][cause] or 0) / trial["step_ms"] for cause in CAUSES] for trial in trials]
    return np.array(shares) * np.array(costs(trials, per))[:, None]


def fails_gate(comparison: Entry, allowed_slowdown: float) -> bool:
    """A slowdown past the limit fails, unless there are repeats and they cannot tell it from noise."""
    return comparison["slowdown"] > allowed_slowdown and comparison["significant"] is not False


def _side(path: Path, chosen: str | None, flag: str) -> Side:
    run = load_run(path)
    configs = {config["id"]: config for config in run.record["configs"]}
    name = chosen or next(iter(configs), "")
    if name not in configs:
        raise InputError(f"{path} has no config {name!r}. Give {flag} one of: {', '.join(configs)}.")
    trials = [trial_entry(trial, budget_of(trial)) for trial in run.trials if trial.record["config"] == name]
    config = config_entry(configs[name], trials)
    if not usable(trials):
        raise InputError(f"{path} has no measured step to compare in config {name}. {config['verdict']['summary']}")
    warnings = [f"{path}: {note}" for note in (*run.notes, *config["notes"])]
    if chosen is None and len(configs) > 1:
        warnings.append(f"{path} has {len(configs)} configs, and its baseline {name} was used. Choose with {flag}.")
    if config["failed"]:
        warnings.append(f"{path}: {config['failed']} of its {len(trials)} trials failed, and were left out.")
    return Side(config, usable(trials), run.record["source"], warnings)


def _unlike(before: Side, after: Side) -> Iterator[str]:
    for what, read in _DESCRIPTIONS.items():
        one, other = (
            sorted({str(value) for trial in side.trials for value in read(trial)}) for side in (before, after)
        )
        if one and other and one != other:
            yield f"The runs are unlike: the {what} was {', '.join(one)} and is {', '.join(other)}."
    if (before.source == "import") != (after.source == "import"):
        yield "The runs are unlike: one was recorded by torch.profiler, which slows a step and sees fewer causes."


def _of_machines(key: str) -> Reader:
    return lambda trial: [machine.get(key) for machine in trial["machines"]]


_DESCRIPTIONS: dict[str, Reader] = {
    **{name: _of_machines(key) for key, name in _HARDWARE.items()},
    "machine's memory in GiB": lambda trial: [round((m.get("memory_bytes") or 0) / 2**30) for m in trial["machines"]],
    "GPU": lambda trial: filter(None, [(trial["gpu"] or {}).get("name")]),
    "torch version": lambda trial: filter(None, [trial["versions"].get("torch")]),
}
