"""Keeps the findings of one config from contradicting each other."""

from collections.abc import Sequence

from stallscope.schema import Settings
from stallscope.schema.report import Finding

from ..data.trial import StoredTrial
from .bounds import state_the_bound
from .in_force import PERSISTENT, PREFETCH, WORKERS, in_force
from .words import IN_ACTION

# Findings that advise using less memory, and the settings that must then not be raised.
_SHORT_OF_MEMORY = {
    "shm_nearly_full": (WORKERS, PREFETCH),
    "swapping": (WORKERS, PREFETCH, "memory.pin", "storage.cache"),
    "memory_growth": (WORKERS, PERSISTENT),
    "pinned_memory": (WORKERS, PREFETCH, "memory.pin"),
}


def ruled_out_by(settings: Settings, findings: Sequence[Finding], trial: StoredTrial) -> str | None:
    """The kind of the finding that advises against these settings."""

    def raises(key: str) -> bool:
        value = settings.get(key)
        return isinstance(value, str) or int(value or 0) > int(in_force(trial, key) or 0)

    kinds = (finding.kind for finding in findings)
    return next((kind for kind in kinds if any(map(raises, settings.keys() & _SHORT_OF_MEMORY.get(kind, ())))), None)


def disagree(first: Settings, second: Settings) -> bool:
    if any(first[key] != second[key] for key in first.keys() & second.keys()):
        return True
    both = first | second
    return both.get(WORKERS) == 0 and (PERSISTENT in both or PREFETCH in both)


def withdraw(finding: Finding, reason: str | None = None) -> None:
    """Takes a finding's settings away. The gain that is left to state is the upper bound."""
    if reason and finding.settings.keys() - IN_ACTION:  # its own text advises them
        finding.next_step = f"The usual remedy is not advised here. {reason}"
    finding.settings = {}
    state_the_bound(finding)
    finding.rejected = [*finding.rejected, reason] if reason else finding.rejected


def reconcile(findings: Sequence[Finding], trial: StoredTrial) -> None:
    """Where two disagree, the earlier one keeps its settings. A config's findings may come from different repeats."""
    advised: Settings = {}
    for finding in findings:
        if finding.kind not in _SHORT_OF_MEMORY and (kind := ruled_out_by(finding.settings, findings, trial)):
            withdraw(
                finding, f"The setting that would help needs more memory, of which there is too little: see {kind}."
            )
        elif disagree(advised, finding.settings):
            withdraw(finding)
        advised |= finding.settings
