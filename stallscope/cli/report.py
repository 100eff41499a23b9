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
    laid_out,
    page_file,
    show_probe_tracebacks,
)

RunPath = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, from run, sweep, trace or import.")]


def report(path: RunPath, format: FormatOption = None, output: OutputOption = None) -> None:
    """Say where each step's time went, and what to change."""
    from stallscope.analysis.render import document, spreadsheet, strict_json
    from stallscope.analysis.report.build import build_report

    path, chosen = path.expanduser(), chosen_format(format, output)
    check_output(output, path)
    show_probe_tracebacks(path)
    if chosen is Format.html:
        from stallscope.analysis.render import page

        emit(page.of_run(path)[1], output or page_file(path))
    elif chosen is Format.json:
        emit(strict_json.render(build_report(path)), output)
    elif chosen is Format.csv:
        emit(spreadsheet.of_report(build_report(path)), output)
    else:
        emit(laid_out(document.of_report(build_report(path)), chosen is Format.markdown, output), output)
