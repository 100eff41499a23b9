"""stallscope predict"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from stallscope.errors import InputError
from stallscope.settings import parse_assignments

from .output import Format, FormatOption, OutputOption, check_output, chosen_format, emit, is_stdout, rendered
from .report import StepsOption


def predict(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A change, such as network.bandwidth=10Gbit.")
    ] = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="CAUSE", help="Take a cause away, such as disk_io.")
    ] = None,
    config: Annotated[str | None, typer.Option(metavar="ID", help="The config to change.  [default: baseline]")] = None,
    steps: StepsOption = None,
    format: FormatOption = None,
    output: OutputOption = None,
) -> None:
    """Replay a run through a model of its pipeline, and say what a change would gain. Nothing is run."""
    run, chosen, settings = run.expanduser(), chosen_format(format, output), parse_assignments(assignments or [])
    if not settings and not without:
        raise InputError("say what to change: --set KEY=VALUE, such as loader.num_workers=4, or --without CAUSE.")
    check_output(output, run)

    from stallscope.analysis.data.window import parse_window
    from stallscope.analysis.predict import predict_run

    causes = [cause.strip() for given in without or [] for cause in given.split(",")]
    prediction = predict_run(run, settings, causes, config, parse_window(steps))
    emit(rendered(prediction, chosen, output), output)
    if prediction.declined:
        if not (chosen is Format.text and is_stdout(output)):
            print(prediction.summary, file=sys.stderr)
        raise typer.Exit(1)
