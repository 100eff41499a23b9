"""What a plan would cost on GPUs, for `--dry-run`."""

from ..sweep.plan import Plan


def gpu_hours(plan: Plan) -> str:
    """The step time is not known before a run, so the estimate is a rate."""
    if plan.steps is None:
        return "GPU-hours: unknown, since each trial runs to the end of the script. Give steps."
    shapes = [plan.settings(trial.config) for trial in plan.trials]
    counted = all("ranks_per_node" in shape for shape in shapes)
    ranks = sum(int(shape["nodes"] or 1) * int(shape.get("ranks_per_node") or 1) for shape in shapes)
    hours = ranks * plan.steps / 3600
    unit = "" if counted else ", if a node has one GPU"
    return (
        f"GPU-hours: {hours:,.{2 if hours >= 0.1 else 4}f} for each second that a step takes{unit}, plus start-up"
        + (", in each round" * plan.auto_repeats)
    )
