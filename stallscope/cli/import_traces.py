"""`stallscope import`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer


def import_traces(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Trace files (JSON or gzip) or folders.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run folder to write. It must be new or empty.")],
) -> None:
    """Turn torch.profiler traces into a run folder, for report and compare."""
    from stallscope.analysis.importer import run

    for launch in run.import_traces(paths, out, lambda text: print(text, file=sys.stderr)):
        steps = max(sum(len(window.numbers) for window in windows) for windows in launch.ranks.values())
        files = sum(map(len, launch.ranks.values()))
        print(f"Imported files: {files}, ranks: {len(launch.ranks)} of {launch.world_size}, steps: {steps}.")
    print(f"Next: stallscope report {shlex.quote(str(out))}")
