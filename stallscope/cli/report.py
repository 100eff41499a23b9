"""stallscope report"""

from pathlib import Path
from typing import Annotated

import typer

from .output import (
    Format,
    FormatOption,
    OutputOption,
    check_output,
    chosen_format,
    emit,
    page_file,
    rendered,
    show_probe_tracebacks,
)

RunPath = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, from run, sweep, trace or import.")]
StepsOption = Annotated[
    str | None, typer.Option(metavar="FIRST-LAST", help="Use only these steps, such as 1000-2000.  [default: all]")
]


def report(path: RunPath, steps: StepsOption = None, format: FormatOption = None, output: OutputOption = None) -> None:
    """Say where each step's time went, and what to change. The job may still be running."""
    from stallscope.analysis.data.trial import load_run
    from stallscope.analysis.data.window import parse_window
    from stallscope.analysis.render import page
    from stallscope.analysis.report.build import report_on

    path, chosen, window = path.expanduser(), chosen_format(format, output), parse_window(steps)
    check_output(output, path)
    show_probe_tracebacks(path)
    if chosen is Format.html:
        emit(page.of_run(path, window)[1], output or page_file(path))
    else:
        emit(rendered(report_on(load_run(path, window)), chosen, output), output)
