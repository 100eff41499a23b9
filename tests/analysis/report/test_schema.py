"""The report's published JSON Schema."""

import json
from pathlib import Path

import jsonschema
import msgspec

from benchmarks.synthetic import Job
from stallscope.schema.report import Report

TESTS = Path(__file__).parents[2]
SCHEMA = json.loads((TESTS.parent / "docs" / "report.schema.json").read_text())


def test_the_published_schema_is_that_of_the_types():
    """To renew it: make reference"""
    assert msgspec.json.schema(Report) == SCHEMA


def test_reports_are_valid(cli, made_up):
    jobs = [Job({"loader.num_workers": n, "ranks_per_node": r}, ranks=r) for n in (0, 2) for r in (1, 2)]
    for run in (made_up(*jobs, repeats=2, steps=4), TESTS / "formats" / "format-1"):
        jsonschema.validate(cli("report", run, "-f", "json").json, SCHEMA)
