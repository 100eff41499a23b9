"""The outcome of `--fail-if-slower`, and how far the repeats bear it out."""

from stallscope.schema.report import Difference, Gate


def gate(found: Difference, limit: float) -> Gate:
    """A slowdown past `limit`, such as 0.05, fails, unless there are repeats and they cannot tell it from noise."""
    interval, over = found.slowdown_interval, found.slowdown > limit
    passed = not over or found.significant is False
    summary = f"Time per {found.basis} changed by {found.slowdown:+.1%}, "
    summary += f"{'over' if over else 'within'} the limit of {limit * 100:g}%."
    conclusive = interval is not None and (not passed or interval[1] <= limit)
    if interval is None:
        summary += " Without repeats on both sides that may be noise: run each with --repeats 3."
    elif passed and over:
        summary += " It passes only because the repeats cannot tell that from noise: add repeats."
    elif not conclusive:
        summary += f" The repeats cannot rule out {interval[1]:+.1%}: add repeats."
    return Gate(limit, passed, conclusive, summary)
