"""Which findings stand for others, and which a report opens with."""

import math

from stallscope.schema.report import Finding, Measurements

from .kinds import KINDS

_MOST_LEADING = 3
_OPENING_SHARE = 0.05  # of the step, for a finding that the verdict does not point to


def without_explained(findings: list[Finding]) -> list[Finding]:
    """Drop each general finding of whose stake more particular ones account for half."""

    def explained_ms(general: Finding) -> float:
        return sum(each.at_stake_ms or 0 for each in findings if general.kind in KINDS[each.kind].explains)

    return [each for each in findings if not each.at_stake_ms or explained_ms(each) < each.at_stake_ms / 2]


def leading(result: Measurements) -> list[Finding]:
    """The findings that the opening of a report states, the most important first."""
    cause, step_ms = result.verdict.cause, result.step_ms or 0
    timed = [each for each in result.findings if each.at_stake_ms and each.kind != "jitter"]
    behind_verdict = [each for each in timed if cause is not None and each.cause == cause][:1]
    apart = [each for each in result.findings if KINDS[each.kind].opens and _matters(each, step_ms)]
    wrong = [each for each in apart if each.kind == "no_gradient_exchange"]  # speed is beside the point then
    small_stall = [each for each in timed[:1] if cause == "compute" and _matters(each, step_ms)]
    verdicts_ms = max((each.at_stake_ms or 0 for each in behind_verdict), default=math.inf)
    # The verdict is about the step, so time outside it, such as validation's, may matter more.
    larger = [each for each in apart if each.cause is None and (each.at_stake_ms or 0) > verdicts_ms]
    shown = {each.kind: each for each in (*wrong, *larger, *behind_verdict, *apart, *small_stall)}
    return list(shown.values())[:_MOST_LEADING] or timed[: cause is not None]


def _matters(finding: Finding, step_ms: float) -> bool:
    if finding.kind == "anomaly_detection" or finding.evidence.get("reached_limit"):  # their stakes are a small part
        return True
    if finding.at_stake_ms is not None:
        return finding.at_stake_ms >= _OPENING_SHARE * step_ms
    return bool(finding.evidence.get("slows_this_run", True))
