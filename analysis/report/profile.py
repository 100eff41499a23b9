"""The report's `profile` block: the steps that --profile recorded, budgeted as any imported trace is."""

from typing import cast

from stallscope.errors import InputError
from stallscope.schema.records import TrialRecord
from stallscope.schema.report import Profile
from stallscope.store.files import read_json
from stallscope.store.layout import RunFolder

from ..attribution.budget import budget_of
from ..attribution.gpu import gpu_summary
from ..data.trial import StoredTrial


def profile_summary(trial: StoredTrial) -> Profile | None:
    """The first report on a run imports its traces. Under `trace`, no one else sees all the ranks end."""
    if not (traces := trial.folder.profiles()):
        return None
    imported = RunFolder(trial.folder.path.parent.parent).profile
    folder = imported.trial(trial.folder.path.name)
    try:
        if len(folder.rank_records()) < len(traces):
            from ..importer.profiles import import_profile

            import_profile(traces, imported, trial.run, {**trial.record, "id": trial.folder.path.name})
        record = cast(TrialRecord, read_json(folder.record))
    except (InputError, OSError, ValueError) as error:
        trial.note(f"The profiled steps are left out: {error}")
        return None
    profiled = StoredTrial(folder, record, {**trial.run, "source": "import"}, trial.settings)
    if (budget := budget_of(profiled)) is None:
        return None
    return Profile(len(budget.lengths), budget.step_ms, budget.causes_ms, gpu_summary(profiled, budget))
