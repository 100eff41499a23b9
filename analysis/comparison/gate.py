"""The outcome of `--fail-if-slower`, and how far the repeats bear it out."""

from ..report.compare import fails_gate
from ..report.trials import Entry


def gate(comparison: Entry, limit: float) -> Entry:
    slowdown, interval = comparison["slowdown"], comparison["slowdown_interval"]
    passed, over = not fails_gate(comparison, limit), slowdown > limit
    summary = f"Time per {comparison['basis']} changed by {slowdown:+.1%}, "
    summary += f"{'over' if over else 'within'} the limit of {limit * 100:g}%."
    conclusive = interval is not None and (not passed or interval[1] <= limit)
    if interval is None:
        summary += " Without repeats on both sides that may be noise: run each with --repeats 3."
    elif passed and over:
        summary += " It passes only because the repeats cannot tell that from noise: add repeats."
    elif not conclusive:
        summary += f" The repeats cannot rule out {interval[1]:+.1%}: add repeats."
    return {"limit": limit, "passed": passed, "conclusive": conclusive, "summary": summary}
