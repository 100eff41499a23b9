import os
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from benchmarks.launch import run_job
from stallscope.analysis.report.build import build_report

LOOP = Path(__file__).parent / "scripts" / "loop.py"


@pytest.fixture
def traced(tmp_path):
    """Runs the loop on two real ranks."""

    def run(*habits, steps=12, name="run", **options):
        out = tmp_path / name
        codes = run_job(LOOP, habits, out, steps=steps, enter=lambda rank: os.chdir(tmp_path), **options)
        trial = build_report(out)["trials"][0]
        return SimpleNamespace(
            codes=codes,
            trial=trial,
            budget=trial["budget_ms"],
            kinds={finding["kind"] for finding in trial["findings"]},
            table=lambda table: pd.read_parquet(out / "trials" / "c00-r0" / table),
            log=lambda rank: (out / "trials" / "c00-r0" / "logs" / f"rank-{rank:05d}.log").read_text(),
        )

    return run
