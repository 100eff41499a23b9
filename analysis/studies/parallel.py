"""DataParallel against DistributedDataParallel, at the same global batch."""

from .. import wording
from ..comparison.difference import basis
from ..report.trials import Entry
from .sweep import Sweep, row_of


def study(sweep: Sweep) -> Entry | None:
    """Any setting that takes both the values `dp` and `ddp`."""
    key = next((key for key in sweep.keys if {"dp", "ddp"} <= set(sweep.values(key))), None)
    if key is None:
        return None
    dp, ddp = ([config for config in sweep.configs if config["settings"].get(key) == mode] for mode in ("dp", "ddp"))
    rival = max(ddp, key=lambda config: (basis(dp[0], config) == "step", config["ranks"]))
    significant = sweep.significant([(dp[0], rival)])[0]
    speedup = 1 / sweep.change(dp[0], rival).ratio
    return {
        "rows": [_row(config, key) for config in (*dp, *ddp)],
        "dp": dp[0]["id"],
        "ddp": rival["id"],
        "speedup": speedup,
        "significant": significant,
        "same_global_batch": basis(dp[0], rival) == "step",
        "on_gpus": dp[0]["gpu"] is not None,
        "summary": _summary(dp[0], rival, speedup, significant),
    }


def _row(config: Entry, key: str) -> Entry:
    memory = config["memory"] or {}
    return {
        **row_of(config, [key]),
        "mode": config["settings"][key],
        "ranks": config["ranks"],
        "samples_per_step": config["samples_per_step"],
        "host_peak_bytes": memory.get("host_peak_bytes"),
        "gpu_reserved_bytes": memory.get("gpu_reserved_bytes"),
    }


def _summary(dp: Entry, ddp: Entry, speedup: float, significant: bool | None) -> str:
    text = f"DDP on {wording.counted(ddp['ranks'], 'rank')} runs at {speedup:.2f}x the speed of DataParallel"
    text += {True: ".", False: ", which may be noise.", None: ", with too few repeats to rule out noise."}[significant]
    if basis(dp, ddp) != "step":
        sizes = f"{dp['samples_per_step']:g} and {ddp['samples_per_step']:g}"
        text += f" Their global batches differ ({sizes}), so this is no fair comparison: set batch.global."
    if dp["gpu"] is None:
        return f"{text} No GPU was used, and on a CPU DataParallel is one plain model: this says nothing about GPUs."
    return (
        f"{text} DataParallel's own copies between GPUs happen inside forward and backward, so they count as compute."
    )
