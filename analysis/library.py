"""What `stallscope.load` returns."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa

from stallscope.schema import CAUSES, Settings
from stallscope.store.parquet import arrow_schema

from .attribution.grid import NS_PER_MS
from .data.trial import load_run
from .report import rows
from .report.build import report_on
from .report.compare import compare_runs
from .report.trials import Entry

_BUDGET_COLUMNS = ["config", "cause", "ms", "share", "low_ms", "high_ms", "delta_ms"]
_FINDING_COLUMNS = ["config", "kind", "cause", "at_stake_ms", "predicted_gain_ms", "rank", "host"]
_FINDING_COLUMNS += ["summary", "next_step", "settings", "evidence"]
_NUMBERS = ("ms", "_s", "_bytes", "_per_step", "share", "slowdown")


class Results:
    """A run folder as tidy frames. Each is made when it is first asked for. NaN means not measured."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._run = load_run(self.path)

    def __repr__(self) -> str:
        return f"<Results of {self.path}: {len(self._run.record['configs'])} configs, {len(self._run.trials)} trials>"

    @cached_property
    def report(self) -> Entry:
        """What `stallscope report --format json` prints, before rounding."""
        return report_on(self._run)

    @cached_property
    def configs(self) -> pd.DataFrame:
        """A row for each config, with a column for each setting."""
        return _frame(rows.config_rows(self.report), ["config"])

    @cached_property
    def trials(self) -> pd.DataFrame:
        """A row for each trial, failed ones too."""
        return _frame(rows.trial_rows(self.report), ["trial", "config", "repeat", "status"])

    @cached_property
    def budgets(self) -> pd.DataFrame:
        """A row for each config and cause. A config's `ms` add up to its step."""
        found = []
        for config in self.report["configs"]:
            for cause in CAUSES:
                spent, interval = config["budget_ms"][cause], config["intervals"]["budget_ms"][cause] or (None, None)
                share = None if spent is None else spent / config["step_ms"]
                change = config["difference"] and config["difference"]["delta_ms"][cause]
                found.append(
                    dict(zip(_BUDGET_COLUMNS, (config["id"], cause, spent, share, *interval, change), strict=True))
                )
        return _frame(found, _BUDGET_COLUMNS)

    @cached_property
    def findings(self) -> pd.DataFrame:
        """A row for each finding of each config."""
        found = [{**each, "config": config["id"]} for config in self.report["configs"] for each in config["findings"]]
        return _frame(found, _FINDING_COLUMNS)

    @cached_property
    def steps(self) -> pd.DataFrame:
        """A row for each trial, rank and step, warm-up included: what that rank itself recorded, in milliseconds."""
        trials = self._run.trials
        tables = [trial.table("steps") for trial in trials]
        frame = pa.concat_tables(tables or [arrow_schema("steps").empty_table()]).to_pandas()
        lengths = [len(table) for table in tables]
        for name, ids in (("config", [t.record["config"] for t in trials]), ("trial", [t.id for t in trials])):
            frame.insert(0, name, pd.Categorical(ids).repeat(lengths))
        times = [name for name in frame.columns if name.endswith("_ns") and name != "start_ns"]
        frame[times] = frame[times].astype(float) / NS_PER_MS
        return frame.rename(columns={name: f"{name[:-3]}_ms" for name in times})

    def compare(
        self,
        new: "Results | str | os.PathLike[str] | None" = None,
        *,
        base_config: str | None = None,
        new_config: str | None = None,
    ) -> Entry:
        """As `stallscope compare`, with this run as the base. Without `new`, both configs are this run's."""
        other = self.path if new is None else new.path if isinstance(new, Results) else Path(new).expanduser()
        return compare_runs(self.path, other, base_config, new_config)

    def predict(
        self, settings: Settings | None = None, *, without: str | Iterable[str] = (), config: str | None = None
    ) -> Entry:
        """As `stallscope predict`: the step with these settings, or without these causes."""
        from .predict import predict_run

        return predict_run(self.path, settings, (without,) if isinstance(without, str) else tuple(without), config)


def _frame(found: list[Entry], first: list[str]) -> pd.DataFrame:
    """A column of numbers is one of floats, even where none was measured."""
    frame = pd.DataFrame(found, columns=list(dict.fromkeys([*first, *(key for row in found for key in row)])))
    return frame.astype({name: float for name in frame.columns if name.endswith(_NUMBERS) and "." not in name})
