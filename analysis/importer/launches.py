"""Find trace files, and sort them into launches of a job, each with its ranks and their windows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stallscope.errors import InputError

from .reader import NotATrace
from .window import Window, read_window

_SUFFIXES = (".json", ".gz")


@dataclass
class Launch:
    """One start of the job: a trial."""

    ranks: dict[int, list[Window]]  # each rank's windows, in the order of time
    notes: list[str] = field(default_factory=list)
    least_ranks: int = 1

    @property
    def world_size(self) -> int:
        stated = (window.world_size or 0 for windows in self.ranks.values() for window in windows)
        return max(*stated, max(self.ranks) + 1, self.least_ranks)


def read_windows(paths: Sequence[Path], say: Callable[[str], None]) -> list[Window]:
    """Read files and folders. Other JSON inside a folder is passed over; a damaged trace never is."""
    windows: dict[tuple[Any, ...], Window] = {}
    for path, files in [(path, _files(path)) for path in paths]:
        foreign = []
        for file in files:
            try:
                window = read_window(file)
            except NotATrace as error:
                foreign.append(error)
                if len(foreign) == len(files):
                    if len(files) == 1:
                        raise
                    raise InputError(f"{path} holds no torch.profiler trace. {foreign[0]}") from None
                say(f"Skipped {file}: it is not a torch.profiler trace.")
                continue
            first = windows.setdefault((window.rank, window.pid, window.start_ns, window.end_ns), window)
            if first is not window:
                say(f"Skipped {file}: it is the same trace as {first.path}.")
    return list(windows.values())


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give torch.profiler trace files, or folders of them.")
    if not path.is_dir():
        return [path]
    files = sorted(
        file
        for file in path.rglob("*")
        if file.suffix.lower() in _SUFFIXES
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if not files:
        raise InputError(f"{path} holds no .json or .gz file. Give the folder that torch.profiler wrote its traces to.")
    return files


def sort_into_launches(windows: list[Window]) -> list[Launch]:
    """A rank's first process belongs to the first launch, its second to the second, and so on."""
    _require_one_job(windows)
    processes: dict[tuple[int | None, Any], list[list[Window]]] = defaultdict(list)
    for window in sorted(windows, key=lambda window: (window.start_ns, window.path)):
        lives = processes[window.rank, window.pid]  # in containers, different processes often have one pid
        if not lives or window.start_ns < (lives[-1][-1].start_ns + lives[-1][-1].end_ns) // 2:
            lives.append([])
        lives[-1].append(window)
    by_rank: dict[int | None, list[list[Window]]] = defaultdict(list)
    for (rank, _), lives in processes.items():
        by_rank[rank] += lives
    if None in by_rank:
        return _without_ranks(by_rank[None])
    launches = [
        Launch({rank: lives[turn] for rank, lives in by_rank.items() if rank is not None and turn < len(lives)})
        for turn in range(max(map(len, by_rank.values())))
    ]
    if len({frozenset(launch.ranks) for launch in launches}) > 1:
        twice = next(lives for lives in by_rank.values() if len(lives) == len(launches))
        raise InputError(
            f"{twice[0][0].path} and {twice[-1][0].path} are both rank {twice[0][0].rank}, from different launches, "
            "and other ranks appear fewer times. Import each launch on its own."
        )
    return launches


def _without_ranks(processes: list[list[Window]]) -> list[Launch]:
    """Processes that ran at the same time are the ranks of one launch."""
    groups: list[list[list[Window]]] = []
    for windows in sorted(processes, key=lambda windows: windows[0].start_ns):
        if not groups or windows[0].start_ns >= max(other[-1].end_ns for other in groups[-1]):
            groups.append([])
        groups[-1].append(windows)
    launches = [Launch(dict(enumerate(sorted(group, key=lambda windows: windows[0].path)))) for group in groups]
    for launch in launches:
        if len(launch.ranks) > 1:
            launch.notes.append("The traces name no ranks, so ranks are numbered in the order of the files' names.")
    return launches


def _require_one_job(windows: list[Window]) -> None:
    def shape(window: Window) -> str:
        if window.rank is None:
            return "names no rank"
        return f"is one of {window.world_size} ranks" if window.world_size else "names a rank and no world size"

    if other := next((window for window in windows if shape(window) != shape(windows[0])), None):
        raise InputError(
            f"these traces are from different jobs: {windows[0].path} {shape(windows[0])}, and {other.path} "
            f"{shape(other)}. Import each job on its own, then use `stallscope compare`."
        )
