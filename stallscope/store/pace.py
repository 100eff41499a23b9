"""How fast a trial ran, without the analysis."""

import pyarrow.compute as pc

from stallscope.schema.records import TrialPace

from .layout import TrialFolder
from .parquet import read_tables


def pace_of(trial: TrialFolder, ranks: int) -> TrialPace | None:
    """The mean step after warm-up. None where there is no such step."""
    steps, _ = read_tables(sorted(trial.path.glob("steps/*.parquet")), "steps", ("warmup", "step_ns", "samples"))
    measured = steps.filter(pc.invert(steps["warmup"]))
    if not len(measured):
        return None
    samples = pc.mean(measured["samples"]).as_py() or 0
    return TrialPace(step_ns=pc.mean(measured["step_ns"]).as_py(), samples=samples * ranks)
