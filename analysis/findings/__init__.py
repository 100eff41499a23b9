"""Findings: a closed set of things worth knowing about a trial, each with its evidence and the next thing to try."""

from stallscope.schema.report import Finding

from . import cpu, gil, gpu_setup, gpu_steps, host, inputs, loader_pace, memory, network, setup, stragglers
from .finding import Evidence
from .kinds import KINDS

__all__ = ["KINDS", "Evidence", "by_weight", "findings_of", "weight"]

_TIMED_RULES = (
    inputs.find,
    loader_pace.find,
    cpu.find,
    network.find,
    stragglers.find,
    host.find,
    gil.find,
    gpu_steps.find,
)
_UNTIMED_RULES = (memory.find, setup.find, gpu_setup.find)


def findings_of(evidence: Evidence) -> list[Finding]:
    found = [finding for rule in _UNTIMED_RULES for finding in rule(evidence)]
    if timed := evidence.timed():
        found += [finding for rule in _TIMED_RULES for finding in rule(timed)]
    return by_weight(found)


def by_weight(findings: list[Finding]) -> list[Finding]:
    """The one with most to gain first. Those with no prediction follow, by what is at stake."""
    return sorted(findings, key=weight)


def weight(finding: Finding) -> tuple[bool, float, float]:
    most_ms = finding.predicted_gain_ms if finding.max_gain_ms is None else finding.max_gain_ms
    return most_ms is None, -(most_ms or 0), -(finding.at_stake_ms or 0)
