"""Make a run folder from trace files."""

from collections.abc import Callable, Sequence
from pathlib import Path

from stallscope import __version__
from stallscope.errors import InputError
from stallscope.schema import FORMAT
from stallscope.schema.records import ConfigRecord, RunRecord
from stallscope.store.files import commit_trial, create_run
from stallscope.store.layout import RunFolder

from .launches import Launch, read_windows, sort_into_launches
from .writer import number_steps, write_trial

CONFIG = "c00"


def import_traces(paths: Sequence[Path], out: Path, say: Callable[[str], None] = lambda text: None) -> list[Launch]:
    """Nothing is written unless every trace could be read. Separate launches of the job become repeats."""
    check_empty(out)
    launches = sort_into_launches(read_windows(paths, say))
    for launch in launches:
        number_steps(launch)
        if len(launches) > 1:
            launch.notes.append(f"The traces are from {len(launches)} launches, which are taken as repeats of one job.")
    run = new_run(out)
    for repeat, launch in enumerate(launches):
        trial_id = f"{CONFIG}-r{repeat}"
        write_trial(run.staged_trial(trial_id), launch, trial_id, CONFIG, repeat)
        commit_trial(run, trial_id)
    run.staged_trial(trial_id).path.parent.rmdir()
    return launches


def check_empty(out: Path) -> None:
    """Before the reading, which may take minutes."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists and is not empty. Choose another --out; nothing was overwritten.")


def new_run(out: Path) -> RunFolder:
    configs = [ConfigRecord(id=CONFIG, settings={})]
    record = RunRecord(format=FORMAT, version=__version__, source="import", script=None, args=[], configs=configs)
    return create_run(out, record)
