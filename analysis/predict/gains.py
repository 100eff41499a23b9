"""What each finding of a report would gain, at a cost that does not grow with the run."""

from typing import NamedTuple

from stallscope.schema.causes import parts_of
from stallscope.schema.report import Finding, TrialReport

from ..attribution.budget import Budget
from ..data.trial import Run, StoredTrial
from ..findings import KINDS, by_weight
from .model import StepModel
from .scenario import LIKELY, Assumptions, Scenario

_MOST_MODELS = 100
_RANK_STEPS = 64  # of one replay
_ALL_RANK_STEPS = 1600  # over all configs
_MOST_STEPS = 20_000  # of a long trial, that a model is made from
_ALIKE = 0.25  # a repeat whose stake differs by less needs no replay of its own
_TOO_MANY = f"Gains are predicted for the first {_MOST_MODELS} configs. For another: stallscope predict --config ID."


class _Known(NamedTuple):
    stake_ms: float
    gain_ms: float | None


class Gains:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._rank_steps = min(_RANK_STEPS, _ALL_RANK_STEPS // max(1, len(run.record["configs"])))
        self._spare = max(0, _MOST_MODELS // 2 - len(run.record["configs"]))  # models, for repeats that differ
        self._modelled: set[str] = set()
        self._known: dict[tuple[str, str], _Known] = {}

    def add_to(self, entry: TrialReport, trial: StoredTrial, budget: Budget | None) -> None:
        """Give each finding of a trial's entry its `predicted_gain_ms`: None where the model declines."""
        findings, config = entry.findings, entry.config
        # An imported trace gives a bound on the gain, and no estimate.
        usable = budget is not None and trial.status == "ok" and trial.run["source"] != "import"
        timed = [each for each in findings if usable and each.at_stake_ms and each.cause != "unexplained"]
        unknown = [each for each in timed if not self._is_known(config, each)]
        if budget and unknown and self._may_model(config):
            model = StepModel(trial, budget.window(_MOST_STEPS), self._rank_steps)
            self._known |= {
                (config, each.kind): _Known((each.at_stake_ms or 0), _gain(model, budget, each)) for each in unknown
            }
        for finding in findings:
            known = self._known.get((config, finding.kind)) if finding in timed else None
            if known and known.gain_ms is not None:
                finding.predicted_gain_ms = known.gain_ms * (finding.at_stake_ms or 0) / known.stake_ms
        entry.findings = by_weight(findings)

    def _is_known(self, config: str, finding: Finding) -> bool:
        known = self._known.get((config, finding.kind))
        return known is not None and abs((finding.at_stake_ms or 0) / known.stake_ms - 1) < _ALIKE

    def _may_model(self, config: str) -> bool:
        if config in self._modelled:
            self._spare -= 1
            return self._spare >= 0
        if len(self._modelled) < _MOST_MODELS:
            self._modelled.add(config)
            return True
        if _TOO_MANY not in self._run.notes:
            self._run.notes.append(_TOO_MANY)
        return False


def _gain(model: StepModel, budget: Budget, finding: Finding) -> float | None:
    """Milliseconds per step. `budget` is the whole trial's, of which the model may have only a window."""
    parts = KINDS[finding.kind].parts or parts_of(finding.cause or "")
    whole_ms, modelled_ms = budget.part_ms(*parts), model.recording.budget.part_ms(*parts)
    if model.doubt or abs(modelled_ms - whole_ms) > _ALIKE * whole_ms:
        return None
    share = min(whole_ms, finding.at_stake_ms or 0) / max(modelled_ms, 1e-9)
    # Where the disk may be at a rate limit, a gain elsewhere is promised only if it holds under that too.
    outlooks = (LIKELY, Assumptions(disk=1)) if model.recording.budget.part_ms("loader_storage") else (LIKELY,)
    step_ms = max(model.step_ms(Scenario(without=frozenset(parts)), assumed) for assumed in outlooks)
    return share * max(0.0, model.recorded_ms - step_ms)
