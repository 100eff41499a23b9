"""Take in the traces that --profile recorded."""

import shutil
import tempfile
from pathlib import Path

from stallscope.schema.records import RunRecord, TrialRecord
from stallscope.store.files import write_json
from stallscope.store.layout import RunFolder, TrialFolder

from .launches import Launch
from .window import read_window
from .writer import write_trial


def import_profile(traces: list[Path], into: RunFolder, run: RunRecord, trial: TrialRecord) -> None:
    """Write a trial's profiled steps as a trial of the same name, in place of any that had fewer ranks' traces."""
    ranks = {window.rank or 0: [window] for window in map(read_window, traces)}
    write_json(into.record, {**run, "source": "import"})
    target = into.trial(trial["id"]).path
    with tempfile.TemporaryDirectory(dir=into.path, prefix=".staging-") as staging:
        staged = TrialFolder(Path(staging, "trial"))
        write_trial(staged, Launch(ranks, least_ranks=trial["ranks"]), trial["id"], trial["config"], trial["repeat"])
        shutil.rmtree(target, ignore_errors=True)
        target.parent.mkdir(exist_ok=True)
        staged.path.rename(target)
