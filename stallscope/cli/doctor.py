"""`stallscope doctor`."""

import json
from typing import Annotated

import typer

from .options import Address, Cluster, Format, TextOrJson, Wait, wait_seconds


def doctor(
    address: Address = None,
    cluster: Cluster = None,
    path: Annotated[
        str | None, typer.Option(metavar="DIR", help="Measure each node's disk here. Default: its temporary folder.")
    ] = None,
    wait: Wait = None,
    style: TextOrJson = Format.text,
) -> None:
    """Check this machine, or every node of a cluster: versions, cores, memory, GPUs, disk and links."""
    import os

    from stallscope.errors import InputError
    from stallscope.orchestrator.cluster.submit import survey_of
    from stallscope.orchestrator.cluster.target import Target
    from stallscope.orchestrator.doctor.survey import this_machine
    from stallscope.orchestrator.doctor.text import render

    if target := Target.of(address, cluster):
        survey = survey_of(target, path, wait_seconds(wait))
    elif path is not None and not os.path.exists(os.path.expanduser(path)):
        raise InputError(f"--path {path} does not exist. Give the folder that holds your data.")
    else:
        survey = this_machine(path)
    print(json.dumps(survey, indent=1) if style is Format.json else render(survey))
    raise typer.Exit(int(any(finding["level"] == "error" for finding in survey["findings"])))
