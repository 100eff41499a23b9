"""The cases and their right answers."""

from dataclasses import dataclass
from pathlib import Path

JOB = Path(__file__).with_name("job.py")


@dataclass(frozen=True)
class Case:
    """`kind` is None where there must be no alarm. A `rank` of -1 is every rank."""

    fault: str
    kind: str | None
    ranks: int = 2
    rank: int = 1
    style: str = "ddp"
    cut: str | None = None  # what `ip link set` does to the rank's port on the switch
    says: str = ""
    script: Path = JOB

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.fault, self.style * (self.style != "ddp"), self.cut, str(self.ranks))))

    @property
    def line(self) -> int | None:
        marks = (line.partition("# at: ")[2].split() for line in self.script.read_text().splitlines())
        return next((number for number, names in enumerate(marks, 1) if self.fault in names), None)


HANGS = [
    Case("uneven", "out_of_batches", says="ran out of batches after 12 steps"),
    Case("uneven", "out_of_batches", 4, 2),
    Case("skip_backward", "skipped_backward", rank=0),
    Case("skip_backward", "skipped_backward", 4, 3),
    Case("extra", "mismatch", rank=0),
    Case("other_kind", "mismatch"),
    Case("other_kind", "mismatch", 4, 2),
    Case("skip_pair", "mismatch", 4, 1, "grid"),
    Case("open", "worker", says="loader worker 0, which is opening"),
    Case("worker_gil", "worker", 4, 2, says="loader worker 0, which is holding the GIL"),
    Case("own_open", "blocked", rank=0, says="sample.jpg"),
    Case("deadlock", "deadlock", says="The thread logger"),
    Case("deadlock", "deadlock", 4, 2, "pipeline"),
    Case("poll", "blocked", 2, 0, "schedule"),
    Case("poll", "blocked", 4, 3, "grid"),
    Case("gil", "gil", 2, 1, "fsdp"),
    Case("gil_thread", "gil", 4, 0, says="in the thread metrics"),
    Case("regex", "gil"),
    Case("stop", "stopped", rank=0),
    Case("stop", "stopped", 4, 1, "pipeline"),
    Case("die", "link", 2, 0, cut="nomaster"),
    Case("die", "link", 4, 2, cut="nomaster"),
    Case("cut", "link", 2, 1, cut="down"),
    Case("cut", "link", 4, 3, cut="nomaster"),
    Case("timeout", "blocked", rank=0, says="A collective timed out after 15 s"),
    Case("pause", "blocked"),  # it recovers
]
SLOW = [
    Case("validation", None, rank=0),
    Case("remote_validation", None, rank=-1),
    Case("checkpoint", None, 4, 0),
    Case("compile", None),
    Case("metrics", None, rank=0),
    Case("long_calls", None),
    Case("start-up", None),
]
