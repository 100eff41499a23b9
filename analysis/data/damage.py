"""Names what a trial's tables lack, by holding them against each other."""

from collections.abc import Mapping

import numpy as np

from ..wording import ranks_text
from .trial import StoredTrial


def note_gaps(
    trial: StoredTrial,
    last: Mapping[str, np.ndarray],
    ranks: np.ndarray,
    steps: np.ndarray,
    recorded: Mapping[str, np.ndarray],
) -> bool:
    """Add notes to the trial, and return whether all its ranks have steps.

    `last` has each rank's last step in each table. `recorded` is the steps table, as `ranks` x `steps`.
    """
    lacking = {"ranks": ~np.isin(ranks, list(trial.ranks))}
    for table, part in (("collectives", "comm"), ("batches", "data")):
        if part in recorded and (table, trial.run["source"]) != ("batches", "import"):
            # A GPU can feel a wait one step after the host recorded it.
            lacking[table] = ((recorded[part] > 0) & (steps > last[table][:, None] + 1)).any(axis=1)
    for table, lacks in lacking.items():
        if lacks.any():
            trial.note(
                f"Records under {table}/ are missing for {ranks_text(ranks[lacks].tolist())}, "
                "so some evidence is left out."
            )
    # Ranks that were stopped end a step apart, and an unfinished step may have left other rows.
    reached = max(int(each.max()) for each in last.values())
    if trial.status == "ok" and (short := last["steps"] < reached - 1).any():
        trial.note(
            f"Steps after step {last['steps'].min()} are missing for {ranks_text(ranks[short].tolist())}, "
            f"although the trial reached step {reached}. Only the steps that all ranks have are used."
        )
    # The other ranks of torch's fake process group do not exist, so none is missing and none is waited for.
    faked = {record.get("backend") for record in trial.ranks.values()} == {"fake"}
    return faked or not trial.note_missing(ranks.tolist())
