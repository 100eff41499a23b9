"""Run folders as releases stored them. They are never regenerated: each later release must open them whole."""

from pathlib import Path

import pytest

import stallscope
from stallscope.analysis.report.build import build_report
from stallscope.schema import FORMAT

HERE = Path(__file__).parent


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_run_of_each_format_opens_whole(version):
    """Each holds 12 steps on 2 ranks. Rank 1's data set sleeps for 80 ms a batch."""
    folder = HERE / f"format-{version}"
    report = build_report(folder)
    (trial,) = report["trials"]
    assert (trial["status"], trial["ranks"], trial["steps"], trial["notes"], report["notes"]) == ("ok", 2, 7, [], [])
    assert (trial["verdict"]["cause"], trial["verdict"]["rank"]) == ("input_other", 1)
    assert trial["budget_ms"]["input_other"] == pytest.approx(80, abs=3)
    assert trial["network"]["payload_bytes_per_step"] == 72
    assert len(stallscope.load(folder).steps) == 24
