"""Replays the settings that a trial's findings propose, and keeps those that help."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from stallscope.schema import Settings
from stallscope.schema.report import Finding

from .. import wording
from ..data.trial import StoredTrial
from ..predict import question
from ..predict.model import StepModel
from ..predict.scenario import OPTIMISTIC, PESSIMISTIC, Scenario
from . import words
from .bounds import likely_gain_ms
from .conflicts import ruled_out_by
from .in_force import PERSISTENT, WORKERS, in_force
from .options import is_about_workers, worker_options

WORTHWHILE = 0.03  # of the step
TIE = 0.015
_CLEAR_GAIN = 0.1  # cores that are full slow each other more than the model says
_SPINNING_WORKERS = "worker_threads"  # their CPU time says little of a batch, so they rule out smaller findings
_CANNOT_TELL = "may help or harm, and this run cannot tell which. `stallscope tune` measures it"


class Choice(NamedTuple):
    """What is advised for a finding. Without a `gain_ms`, the model has not covered the settings."""

    settings: Settings
    gain_ms: float | None = None
    rejected: str | None = None


def covers(model: StepModel, settings: Settings) -> bool:
    return all(key in question.COVERED and not question.lacking(model, settings, key) for key in settings)


def unchecked(finding: Finding, trial: StoredTrial) -> Choice:
    """Where nothing can be replayed, the settings that often make a job slower are not advised."""
    settings = finding.settings
    fewer = WORKERS in settings and int(settings[WORKERS] or 0) < int(in_force(trial, WORKERS) or 0)
    iterable = any(loader.get("iterable") for _, loader in trial.training_loaders())
    if fewer or "network.compression" in settings or (iterable and WORKERS in settings):
        return Choice({}, rejected=f"{words.named(settings, trial)} {_CANNOT_TELL}.")
    return Choice(settings)


def choose(model: StepModel, findings: Sequence[Finding]) -> list[Choice]:
    """One for each finding. The loader's workers are chosen once for all of them."""
    if model.doubt:
        return [unchecked(finding, model.recording.trial) for finding in findings]
    owner, workers = _workers(model, findings)
    return [workers if finding is owner else _own_choice(model, finding) for finding in findings]


def _own_choice(model: StepModel, finding: Finding) -> Choice:
    settings = finding.settings
    if not settings or not covers(model, settings):
        return unchecked(finding, model.recording.trial)
    if is_about_workers(settings):
        return Choice({})
    if "storage.cache" in settings and (size := _beyond_memory(model)):
        return _rejected(model, settings, f"is not possible: its {wording.size(size)} are more than the node's memory")
    if finding.at_stake_ms:
        return _checked(model, settings)
    harmless = likely_gain_ms(model, Scenario(settings)) > -TIE * model.recorded_ms  # it is there to save memory
    return Choice(settings) if harmless else _rejected(model, settings, "would slow the step")


def _beyond_memory(model: StepModel) -> float | None:
    """The bytes that all ranks read in an epoch, if a node cannot hold them. Shuffling gives each node all in time."""
    recording = model.recording
    batch_bytes = recording.mean("fetch_bytes") / max(recording.mean("batches"), 1e-9)
    size = batch_bytes * (recording.loader.get("batches_per_epoch") or 0) * (recording.loader.get("shards") or 1)
    memories = [memory for machine in recording.trial.machines if (memory := machine.get("memory_bytes"))]
    return size if size > min(memories, default=size) else None


def _workers(model: StepModel, findings: Sequence[Finding]) -> tuple[Finding | None, Choice]:
    """The smallest change that comes close to the best step, and the largest finding that it answers."""
    trial, now = model.recording.trial, model.recording.workers
    timed = sorted((each for each in findings if each.at_stake_ms), key=lambda each: -(each.at_stake_ms or 0))
    timed = list(takewhile(lambda each: each.kind != _SPINNING_WORKERS, timed)) if covers(model, {WORKERS: 1}) else []
    proposals = [(finding, settings) for finding in timed for settings in worker_options(model, finding)]
    options = {tuple(each.items()): each for _, each in proposals if not ruled_out_by(each, findings, trial)}
    if not options:
        return None, Choice({})

    def step_of(settings: Settings) -> int:
        return int(settings.get(WORKERS, now) or 0) - now

    gains = [(likely_gain_ms(model, Scenario(settings)), settings) for settings in options.values()]
    least_ms = max(gain_ms for gain_ms, _ in gains) - TIE * model.recorded_ms
    gain_ms, chosen = min((each for each in gains if each[0] >= least_ms), key=lambda each: abs(step_of(each[1])))
    ends_restarts = chosen.get(PERSISTENT) or chosen.get(WORKERS) == 0
    owner = next(
        finding
        for finding, settings in proposals
        if settings == chosen or step_of(settings) * step_of(chosen) > 0 or (ends_restarts and not step_of(settings))
    )
    if owner.kind == "decoding_fills_cores" and gain_ms < _CLEAR_GAIN * model.recorded_ms:
        return owner, _rejected(model, chosen, "would gain little, since the cores are full")
    return owner, _checked(model, chosen, gain_ms)


def _checked(model: StepModel, settings: Settings, gain_ms: float | None = None) -> Choice:
    """A change must be worth making, and must do no harm at either end of the costs that the run did not show."""
    scenario = Scenario(settings)
    gain_ms = likely_gain_ms(model, scenario) if gain_ms is None else gain_ms
    if gain_ms < WORTHWHILE * model.recorded_ms:
        return _rejected(model, settings, "would not help, according to a replay of this run")
    if any(model.step_ms(scenario, assumed) > model.recorded_ms for assumed in (PESSIMISTIC, OPTIMISTIC)):
        return _rejected(model, settings, _CANNOT_TELL)
    return Choice(settings, gain_ms)


def _rejected(model: StepModel, settings: Settings, why: str) -> Choice:
    return Choice({}, rejected=f"{words.named(settings, model.recording.trial)} {why}.")
