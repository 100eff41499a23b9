"""The one owner of the paths inside a run folder."""

import os
from dataclasses import dataclass
from fnmatch import filter as matching
from pathlib import Path
from urllib.parse import quote


def _rank_name(rank: int) -> str:
    return f"rank-{rank:05d}"


def _files(folder: Path, pattern: str) -> list[Path]:
    """Several times as quick as `Path.glob`, which counts in a run of thousands of folders."""
    try:
        return [folder / name for name in sorted(matching(os.listdir(folder), pattern))]
    except OSError:
        return []


@dataclass(frozen=True)
class TrialFolder:
    """No two hosts write the same file, except an identical `trial.json`, so folders merge by copying."""

    path: Path

    @property
    def record(self) -> Path:
        return self.path / "trial.json"

    def table(self, name: str, rank: int) -> Path:
        return self.path / name / f"{_rank_name(rank)}.parquet"

    def table_files(self, name: str) -> list[Path]:
        return _files(self.path / name, "[!.]*.parquet")

    def rank_record(self, rank: int) -> Path:
        return self.path / "ranks" / f"{_rank_name(rank)}.json"

    def rank_records(self) -> list[Path]:
        return _files(self.path / "ranks", "rank-*.json")

    def log(self, rank: int) -> Path:
        return self.path / "logs" / f"{_rank_name(rank)}.log"

    def profile(self, rank: int) -> Path:
        return self.path / "profiles" / f"{_rank_name(rank)}.pt.trace.json.gz"

    def profiles(self) -> list[Path]:
        return _files(self.path / "profiles", "rank-*.json.gz")

    def samples(self, host: str) -> Path:
        return self.path / "samples" / f"host-{quote(host, safe='')}.parquet"

    def machine(self, host: str) -> Path:
        return self.path / "machines" / f"host-{quote(host, safe='')}.json"

    def machines(self) -> list[Path]:
        return _files(self.path / "machines", "host-*.json")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def html_report(self) -> Path:
        return self.path / "report.html"

    @property
    def profile(self) -> "RunFolder":
        """The steps that --profile recorded, imported as a run of their own with the same configs and trials."""
        return RunFolder(self.path / "profile")

    def trial(self, trial_id: str) -> TrialFolder:
        return TrialFolder(self.path / "trials" / trial_id)

    def staged_trial(self, trial_id: str) -> TrialFolder:
        """Where a trial is put together. Readers never look here."""
        return TrialFolder(self.path / ".staging" / trial_id)

    def trials(self) -> list[TrialFolder]:
        return [TrialFolder(path) for path in sorted((self.path / "trials").glob("[!.]*")) if path.is_dir()]
