"""What the node actor and the launcher's processes tell each other."""

import signal
from dataclasses import dataclass

from stallscope.schema.records import RankSpec

STACK_SIGNAL = signal.SIGRTMIN + 5  # training scripts use SIGUSR1 and SIGUSR2 for themselves


@dataclass(frozen=True)
class Preloaded:
    """A parent's greeting."""

    import_ns: int
    modules: frozenset[str]  # top-level names
    variables: frozenset[str]  # the environment variables that Python code read during the imports
    touched_cuda: bool


@dataclass(frozen=True)
class View:
    """A scratch view of the file system: `root` + an absolute path stands for that path."""

    root: str
    workdir: str
    data: list[str]  # never copied, and written in place
    named: list[str]  # absolute paths that the user gave to the script
    since_ns: int  # files older than this are the user's


@dataclass(frozen=True)
class RankStart:
    rank: int
    spec: RankSpec
    env: dict[str, str]
    view: View
    log: str
    stacks: str
    fresh: bool
