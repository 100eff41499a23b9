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


def report(path: RunPath, format: FormatOption = None, output: OutputOption = None) -> None:
    """Say where each step's time went, and what to change."""
    from stallscope.analysis.data.trial import load_run
    from stallscope.analysis.render import page
    from stallscope.analysis.report.build import report_on

    path, chosen = path.expanduser(), chosen_format(format, output)
    check_output(output, path)
    show_probe_tracebacks(path)
    if chosen is Format.html:
        emit(page.of_run(path)[1], output or page_file(path))
    else:
        emit(rendered(report_on(load_run(path)), chosen, output), output)
