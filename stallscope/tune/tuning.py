"""One tuning from start to end, and its result as plain data."""

from collections.abc import Collection
from pathlib import Path
from statistics import fmean

from stallscope.analysis import wording
from stallscope.analysis.advice.edits import Script
from stallscope.analysis.wording import assignments
from stallscope.errors import StallscopeError
from stallscope.orchestrator.sweep.plan import Plan
from stallscope.schema import FORMAT, Settings
from stallscope.schema.prediction import Confirmation, TriedChange, TriedRule, Tuning
from stallscope.settings import lookup

from .advice import Rule, hardware, rules_of_thumb
from .ideas import Idea
from .search import Attempt, Search
from .trials import Execute, Limits, Trials

_CONSEQUENCES = {
    "random stream": "{} shifts the random stream: a seeded run draws other augmentations, from the same distribution.",
    "mathematics": "{} changes the training's mathematics. Check that the model still converges.",
}
_RACE = "A non-blocking copy reads its source later. Check that nothing refills a pinned buffer before it is copied."
_KEPT_STATE = "Persistent workers keep their copy of the data set, and do not see changes made to it between epochs."


class NoBaseline(StallscopeError):
    """The script did not give steps to tune. The run folder says why."""


def tune(
    plan: Plan, out: Path, execute: Execute, limits: Limits, allowed: Collection[str] = (), kept: Collection[str] = ()
) -> Tuning:
    """The plan's one config is the baseline, and its `repeats` are those of the proof."""
    trials = Trials(plan, out, execute, limits)
    (first,) = trials.run([{}])
    if first.entry.status != "ok" or first.entry.steps < 3:
        raise NoBaseline(f"the baseline gives nothing to tune. {first.entry.verdict.summary}")
    search = Search(trials, first, allowed, kept)
    search.explore()
    rules = rules_of_thumb(search.baseline)
    for rule in rules:
        if not rule.void:
            search.try_if_room(Idea(rule.changes, f"the rule of thumb '{rule.name}'", 0))
    search.confirm()
    return _result(search, rules)


def _result(search: Search, rules: list[Rule]) -> Tuning:
    proof, trials, baseline = search.proof, search.trials, search.baseline
    won = proof.holds
    changes = search.best.changes if won else {}
    entry = Tuning(
        format=FORMAT,
        run=str(trials.out),
        outcome="improved" if won else "unconfirmed" if _unconfirmed(search) else "no change",
        settings=changes,
        baseline_ms=fmean(proof.steps_ms()[0] or [baseline.step_ms]),
        verdict=baseline.result.entry.verdict,
        confirmation=_confirmation(search),
        edits=Script.of(baseline.result.trial, all_loaders=True).edits(changes),
        consequences=_consequences(changes),
        tried=[_tried(attempt) for attempt in search.attempts],
        rules_of_thumb=[_rule(search, rule) for rule in rules],
        hardware=hardware(search.best if won else baseline),
        trials=trials.count,
        seconds=trials.elapsed_s,
        memory_limit_bytes=search.memory_limit,
        notes=search.notes
        + ["A limit ended the search with ideas left: raise --max-trials or --max-time."] * search.cut_short,
    )
    entry.summary = _summary(entry)
    return entry


def _unconfirmed(search: Search) -> bool:
    """A limit came before the evidence did."""
    if search.best is search.baseline:
        return search.cut_short
    return search.proof.change is None and all(each.step_ms for each in search.proof.new)


def _confirmation(search: Search) -> Confirmation | None:
    if search.best is search.baseline:
        return None
    (base, new), change, baseline = search.proof.steps_ms(), search.proof.change, search.baseline
    predicted_ms = None if baseline.model.doubt else baseline.predicted_ms(search.best.changes)
    return Confirmation(
        config=search.best.result.entry.config,
        settings=search.best.changes,
        baseline_steps_ms=base,
        steps_ms=new,
        step_ms=fmean(new or [search.best.step_ms]),
        predicted_gain=predicted_ms and 1 - predicted_ms / baseline.step_ms,
        gain=1 - change.ratio if change else None,
        gain_interval=[1 - bound for bound in reversed(change.bounds)] if change and change.bounds else None,
        failed=len(search.proof.new) - len(new),
    )


def _consequences(changes: Settings) -> list[str]:
    found = []
    for kind, text in _CONSEQUENCES.items():
        if keys := [key for key in changes if lookup(key).changes == kind]:
            found.append(text.format(f"Changing {' and '.join(keys)}"))
    found += [_RACE] * bool(changes.get("memory.non_blocking"))
    return found + [_KEPT_STATE] * bool(changes.get("loader.persistent_workers"))


def _tried(attempt: Attempt) -> TriedChange:
    entry = attempt.result.entry
    return TriedChange(
        config=entry.config,
        settings=attempt.changes,
        reason=attempt.reason,
        predicted_ms=attempt.predicted_ms,
        step_ms=attempt.result.step_ms,
        memory_bytes=entry.memory.host_peak_bytes,
        status="failed" if not attempt.result.step_ms else "over memory" if attempt.over_memory else "ok",
    )


def _rule(search: Search, rule: Rule) -> TriedRule:
    baseline = search.baseline
    changes = search.from_baseline(baseline, rule.changes)
    attempt = None if rule.void else search.attempt_at(changes)
    note = rule.void or (None if changes else "the script does this already")
    if not note and not attempt:
        note = f"not run: {search.obstacle(baseline, rule.changes) or 'the limits left no room'}"
    return TriedRule(
        rule=rule.name,
        settings=rule.changes,
        predicted_ms=None if rule.void or baseline.model.doubt else baseline.predicted_ms(rule.changes),
        step_ms=attempt.result.step_ms if attempt else None,
        note="the trial failed" if attempt and not attempt.result.step_ms else note,
    )


def _summary(entry: Tuning) -> str:
    proof = entry.confirmation
    if proof is None:
        if entry.outcome == "unconfirmed":
            return "Nothing that was tried helps, but a limit ended the search."
        return f"No change is recommended: nothing within reach shortens the {wording.ms(entry.baseline_ms)} step."
    named = assignments(proof.settings)
    if proof.failed:
        return f"No change is recommended: {named} looked faster, but failed when it was run again."
    if proof.gain_interval is None:
        return f"{named} looked faster, but the limits left no room to confirm it. Raise --max-trials or --max-time."
    low, high = proof.gain_interval
    gain = f"{proof.gain:z.0%} (95% interval: {low:z.0%} to {high:z.0%})"
    if entry.outcome != "improved":
        return f"No change is recommended: {named} looked faster, but fresh repeats showed a gain of only {gain}."
    steps = f"from {wording.ms(entry.baseline_ms)} to {wording.ms(proof.step_ms)}"
    return f"{named} takes the step {steps}, a gain of {gain}."
