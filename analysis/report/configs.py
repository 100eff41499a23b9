"""A config's entry in the report: its trials' entries, over repeats."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from stallscope.schema import CAUSES
from stallscope.schema.records import STARTUP_PARTS, ConfigRecord

from ..attribution.startup import startup_verdict
from ..attribution.verdict import CAVEATS, Culprit, Verdict, cannot_tell, leading_cause, stated
from ..comparison import statistics
from ..findings import Finding, by_weight
from .trials import PACE_KEYS, Entry


def usable(trials: Sequence[Entry]) -> list[Entry]:
    """The trials that count as repeats."""
    return [trial for trial in trials if trial["status"] == "ok" and trial["step_ms"]]


def config_entry(config: ConfigRecord, trials: Sequence[Entry]) -> Entry:
    ok = [trial for trial in trials if trial["status"] == "ok"]
    repeats = usable(trials)
    known = repeats or ok or trials
    first = known[0] if known else {}
    entry: Entry = {
        "id": config["id"],
        "status": "ok" if ok else "failed" if trials else "not run",
        "settings": config["settings"],
        "effective": first.get("effective", {}),
        "trials": [trial["id"] for trial in trials],
        "repeats": len(repeats),
        "failed": len(trials) - len(ok),
        "ranks": first.get("ranks"),
        "hosts": list(dict.fromkeys(host for trial in trials for host in trial["hosts"])),
        "steps": sum(trial["steps"] for trial in repeats),
        **{key: _mean([trial[key] for trial in repeats]) for key in PACE_KEYS},
        "budget_ms": _mean([trial["budget_ms"] for trial in repeats]) or dict.fromkeys(CAUSES),
        "startup_ms": _mean([trial["startup_ms"] for trial in ok]) or dict.fromkeys((*STARTUP_PARTS, "cuda_context")),
        **{
            key: _mean([trial[key] for trial in ok])
            for key in ("cuda_startup_ms", "network", "memory", "gpu", "profile")
        },
    }
    if entry["samples_per_step"]:
        entry["samples_per_s"] = entry["samples_per_step"] / entry["step_ms"] * 1000
    entry["intervals"] = _intervals(repeats, entry["samples_per_step"])
    entry["verdict"] = _verdict(entry, known)
    entry["startup_verdict"] = startup_verdict(entry["startup_ms"])
    entry["findings"] = _recurring(known)
    entry["notes"] = list(dict.fromkeys(note for trial in trials for note in trial["notes"]))
    return entry


def _mean(values: Sequence[Any]) -> Any:
    """Of numbers, or key by key of objects. Nulls are passed over, and anything else is taken from the first."""
    values = [value for value in values if value is not None]
    if not values:
        return None
    if isinstance(values[0], dict):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _mean([value.get(key) for value in values]) for key in keys}
    return fmean(values) if isinstance(values[0], int | float) and not isinstance(values[0], bool) else values[0]


def _intervals(repeats: Sequence[Entry], samples: float | None) -> Entry:
    def bounds(values: list[float | None]) -> list[float] | None:
        found = statistics.interval([value for value in values if value is not None])
        return None if found is None else [max(0.0, found[0]), max(0.0, found[1])]

    return {
        "step_ms": bounds([trial["step_ms"] for trial in repeats]),
        "samples_per_s": bounds([trial["samples_per_s"] for trial in repeats]) if samples else None,
        "budget_ms": {cause: bounds([trial["budget_ms"][cause] for trial in repeats]) for cause in CAUSES},
    }


def _verdict(entry: Entry, trials: Sequence[Entry]) -> Verdict:
    if not trials:
        return cannot_tell("none of its trials has run")
    verdicts = [trial["verdict"] for trial in trials]
    doubts = [verdict for verdict in verdicts if verdict["cause"] is None]
    if len(verdicts) == 1 or 2 * len(doubts) >= len(verdicts):
        return (doubts or verdicts)[0]
    cause = leading_cause(entry["budget_ms"], entry["step_ms"])
    agreeing = [verdict for verdict in verdicts if verdict["cause"] == cause]
    if 2 * len(agreeing) <= len(verdicts):
        named = ", ".join(verdict["cause"] or "none" for verdict in verdicts)
        return cannot_tell(f"the repeats disagree ({named}): add repeats, on a quieter machine if you can")
    culprit, votes = Counter(Culprit(verdict["rank"], verdict["host"]) for verdict in agreeing).most_common(1)[0]
    verdict = stated(cause, entry["budget_ms"], entry["step_ms"], culprit if 2 * votes > len(verdicts) else Culprit())
    verdict["summary"] += "".join(each for each in CAVEATS if any(each in one["summary"] for one in agreeing))
    return verdict


def _recurring(trials: Sequence[Entry]) -> list[Finding]:
    """The findings of most repeats, each as the repeat with the median stake saw it."""
    seen: dict[tuple[str, Any], list[Finding]] = defaultdict(list)
    for trial in trials:
        for finding in trial["findings"]:
            seen[finding["kind"], finding["evidence"].get("setting")].append(finding)
    return by_weight([by_weight(each)[len(each) // 2] for each in seen.values() if 2 * len(each) > len(trials)])
