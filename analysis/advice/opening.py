"""The advice that a config's report opens with."""

from stallscope.schema.advice import Advice, Gain
from stallscope.schema.report import ConfigReport, Finding

from . import words

NOISE = "jitter"  # the kind of finding that nothing can be gained from


def gain_of(finding: Finding, config: ConfigReport) -> Gain | None:
    """Where the model declines, what is at stake is the upper bound."""
    gain_ms = finding.at_stake_ms if finding.predicted_gain_ms is None else finding.predicted_gain_ms
    if not gain_ms or not config.step_ms or finding.kind == NOISE:
        return None
    detail = f" in config {other}" if (other := finding.evidence.get("measured_in")) else ""
    return words.gain(gain_ms, finding.gain_basis or "upper bound", config, config.world_size, detail)


def advice_of(finding: Finding, config: ConfigReport) -> Advice:
    return Advice(
        finding=finding.kind,
        problem=finding.summary,
        action=finding.action or finding.next_step,
        settings=finding.settings,
        edits=finding.edits,
        consequences=finding.consequences,
        gain=gain_of(finding, config),
    )


def opening(config: ConfigReport) -> list[Advice]:
    """For the findings that lead, and then for the first one with a setting that helps."""
    shown = _leading(config)
    if shown and not any(each.settings for each in shown):
        shown += [each for each in config.findings if each.gain_basis in ("predicted", "measured")][:1]
    return [advice_of(finding, config) for finding in shown]


def _leading(config: ConfigReport) -> list[Finding]:
    """The largest finding behind the verdict, or else the largest of all."""
    cause, timed = config.verdict.cause, [each for each in config.findings if each.at_stake_ms and each.kind != NOISE]
    return [] if cause is None else ([each for each in timed if each.cause == cause] or timed)[:1]
