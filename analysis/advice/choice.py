"""Replays the settings that a trial's findings propose, and keeps those that help."""

from collections.abc import Sequence
from typing import NamedTuple

from stallscope.schema import Settings
from stallscope.schema.report import Finding

from ..data.trial import StoredTrial
from ..predict import question
from ..predict.model import StepModel
from ..predict.scenario import LIKELY, OPTIMISTIC, PESSIMISTIC, Assumptions, Scenario
from . import words
from .conflicts import ruled_out_by
from .in_force import WORKERS, in_force
from .options import is_about_workers, worker_options

WORTHWHILE = 0.03  # of the step
TIE = 0.015


class Choice(NamedTuple):
    """What is advised for a finding. Without a `gain_ms`, the model has not covered the settings."""

    settings: Settings
    gain_ms: float | None = None
    rejected: str | None = None


def covers(model: StepModel, settings: Settings) -> bool:
    return all(key in question.COVERED and not question.lacking(model, settings, key) for key in settings)


def likely_gain_ms(model: StepModel, scenario: Scenario) -> float:
    """Where the disk may be at a rate limit, a gain is promised only if it holds under that too."""
    outlooks = (LIKELY, Assumptions(disk=1)) if model.recording.budget.part_ms("loader_storage") else (LIKELY,)
    return model.recorded_ms - max(model.step_ms(scenario, assumed) for assumed in outlooks)


def unchecked(finding: Finding, trial: StoredTrial) -> Choice:
    """Where nothing can be replayed, the settings that often make a job slower are not advised."""
    settings = finding.settings
    fewer = WORKERS in settings and int(settings[WORKERS] or 0) < int(in_force(trial, WORKERS) or 0)
    iterable = any(loader.get("iterable") for _, loader in trial.training_loaders())
    if fewer or "network.compression" in settings or (iterable and WORKERS in settings):
        subject = words.named(settings, trial)
        return Choice(
            {}, rejected=f"{subject} may help or harm, and this run cannot tell. `stallscope tune` measures it."
        )
    return Choice(settings)


def choose(model: StepModel, findings: Sequence[Finding]) -> list[Choice]:
    """One for each finding. The loader's workers are chosen once for all of them."""
    trial = model.recording.trial
    if model.doubt:
        return [unchecked(finding, trial) for finding in findings]
    owner, workers = _workers(model, findings)
    choices = []
    for finding in findings:
        if finding is owner:
            choices.append(workers)
        elif workers.settings and is_about_workers(finding.settings):
            choices.append(Choice({}))
        elif not finding.settings or not covers(model, finding.settings):
            choices.append(unchecked(finding, trial))
        elif finding.at_stake_ms:
            choices.append(
                Choice({}) if owner and is_about_workers(finding.settings) else _checked(model, finding.settings)
            )
        else:  # the setting saves memory, and must cost no time
            harmless = likely_gain_ms(model, Scenario(finding.settings)) > -TIE * model.recorded_ms
            choices.append(
                Choice(finding.settings) if harmless else _rejected(model, finding.settings, "would slow the step")
            )
    return choices


def _workers(model: StepModel, findings: Sequence[Finding]) -> tuple[Finding | None, Choice]:
    """The fewest workers that come close to the best step, and the finding that they answer."""
    options: dict[tuple[object, ...], tuple[Finding, Settings]] = {}
    for finding in sorted((each for each in findings if each.at_stake_ms), key=lambda each: -(each.at_stake_ms or 0)):
        for settings in worker_options(model, finding) if covers(model, {WORKERS: 1}) else ():
            if not ruled_out_by(settings, findings, model.recording.trial):
                options.setdefault(tuple(settings.items()), (finding, settings))
    if not options:
        return None, Choice({})
    gains = [(likely_gain_ms(model, Scenario(settings)), owner, settings) for owner, settings in options.values()]
    least_ms = max(gain_ms for gain_ms, _, _ in gains) - TIE * model.recorded_ms
    gain_ms, owner, settings = min(
        (each for each in gains if each[0] >= least_ms),
        key=lambda each: (each[2].get(WORKERS, model.recording.workers), -each[0]),
    )
    return owner, _checked(model, settings, gain_ms)


def _checked(model: StepModel, settings: Settings, gain_ms: float | None = None) -> Choice:
    """A change must be worth making, and must do no harm at either end of the costs that the run did not show."""
    scenario = Scenario(settings)
    gain_ms = likely_gain_ms(model, scenario) if gain_ms is None else gain_ms
    if gain_ms < WORTHWHILE * model.recorded_ms:
        return _rejected(model, settings, "would not help, by a replay of this run")
    if any(model.step_ms(scenario, assumed) > model.recorded_ms for assumed in (PESSIMISTIC, OPTIMISTIC)):
        return _rejected(model, settings, "may help or harm, and this run cannot tell. `stallscope tune` measures it")
    return Choice(settings, gain_ms)


def _rejected(model: StepModel, settings: Settings, why: str) -> Choice:
    return Choice({}, rejected=f"{words.named(settings, model.recording.trial)} {why}.")
