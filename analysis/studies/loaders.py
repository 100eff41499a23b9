"""Workers, pinning and prefetch: what they buy in speed, and what they cost in memory."""

from .. import wording
from ..report.trials import Entry
from .sweep import INPUT_CAUSES, Sweep, is_void, named, row_of, spent_ms

KEYS = ("loader.num_workers", "memory.pin", "loader.prefetch_factor")
_AS_FAST = 0.03


def study(sweep: Sweep) -> Entry | None:
    """All other settings are as in the baseline."""
    configs = next(iter(sweep.groups(KEYS)), [])
    if len(configs) < 2:
        return None
    keys = [key for key in KEYS if len({config["settings"].get(key) for config in configs}) > 1]
    rows = {config["id"]: _row(config, keys) for config in configs}
    distinct = [c for place, c in enumerate(configs) if not any(is_void(earlier, c) for earlier in configs[:place])]
    if not keys or len(distinct) < 2:
        return None
    fastest = min(distinct, key=lambda config: config["step_ms"])
    near = [config for config in distinct if config["step_ms"] <= (1 + _AS_FAST) * fastest["step_ms"]]
    leanest = min(near, key=lambda config: rows[config["id"]]["host_peak_bytes"] or float("inf"))
    told = sweep.significant([(configs[0], config) for config in distinct[1:]])
    beats_first = None if fastest is configs[0] else told[distinct.index(fastest) - 1]
    return {
        "rows": list(rows.values()),
        "fastest": fastest["id"],
        "leanest": leanest["id"],
        "summary": _summary(rows[configs[0]["id"]], rows[fastest["id"]], rows[leanest["id"]], beats_first),
    }


def _row(config: Entry, keys: list[str]) -> Entry:
    memory = config["memory"] or {}
    gpu = [memory[key] for key in ("gpu_reserved_bytes", "gpu_context_bytes") if memory.get(key) is not None]
    return {
        **row_of(config, keys),
        "input_ms": spent_ms(config, *INPUT_CAUSES),
        "cpu_contention_ms": config["budget_ms"]["cpu_contention"],
        "h2d_ms": config["budget_ms"]["h2d"],
        "host_peak_bytes": memory.get("host_peak_bytes"),
        "shm_peak_bytes": memory.get("shm_peak_bytes"),
        "gpu_peak_bytes": sum(gpu) if gpu else None,
    }


def _summary(first: Entry, fastest: Entry, leanest: Entry, beats_first: bool | None) -> str:
    text = f"{named(fastest)} measured fastest"
    if fastest is not first:
        text += f", at {first['step_ms'] / fastest['step_ms']:.2f}x the speed of {first['config']}"
        text += {True: "", False: ", which may be noise", None: ", with too few repeats to rule out noise"}[beats_first]
    peaks = first["host_peak_bytes"], fastest["host_peak_bytes"], leanest["host_peak_bytes"]
    if not all(peaks):
        return f"{text}."
    text += f". Its host memory peaks at {wording.size(peaks[1])}"
    text += "." if fastest is first else f", against {wording.size(peaks[0])}."
    if peaks[2] < (1 - _AS_FAST) * peaks[1]:
        text += f" {named(leanest)} is within {_AS_FAST:.0%} of its speed, with {wording.size(peaks[2])}."
    return text
