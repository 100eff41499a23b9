"""The jobs. Most have a setting that helps. The last have one that looks as if it would, and does not."""

from dataclasses import dataclass, field

from stallscope.schema import Settings

LINK = "network.bandwidth"


@dataclass(frozen=True)
class Job:
    name: str
    args: str
    ranks: int = 1
    settings: Settings = field(default_factory=dict)
    steps: int = 35


JOBS = (
    Job("remote store", "--wait-ms 3"),
    Job("remote store, mild", "--wait-ms 0.6"),
    Job("remote store, 2 ranks", "--wait-ms 2.5", 2),
    Job("remote store, 1 worker, 2 ranks", "--wait-ms 4 --workers 1", 2),
    Job("remote store, 2 workers", "--wait-ms 8 --workers 2"),
    Job("remote store, uneven", "--wait-ms 4 --uneven --workers 1"),
    Job("remote store, large samples", "--wait-ms 2 --side 160"),
    Job("remote store and decoding", "--wait-ms 2 --native 30"),
    Job("remote store and Python, 1 worker", "--wait-ms 3 --python 15 --workers 1"),
    Job("remote store, short epochs", "--wait-ms 4 --epoch 15"),
    Job("decoding", "--native 40"),
    Job("decoding, heavy", "--native 110 --width 16"),
    Job("decoding, 1 worker", "--native 110 --width 12 --workers 1"),
    Job("Python decoding", "--python 25"),
    Job("Python decoding, 1 worker", "--python 60 --width 12 --workers 1"),
    Job("short epochs", "--epoch 6 --workers 2"),
    Job("short epochs, 2 ranks", "--epoch 10 --workers 2 --wait-ms 1", 2),
    Job("short epochs, slow connection", "--epoch 10 --workers 1 --connect-ms 100 --wait-ms 1"),
    Job("needless workers, 2 ranks", "--workers 3 --width 8 --side 96", 2),
    Job("too many threads", "--threads 2 --width 8", 2, steps=15),
    Job("pinned to one core, 2 ranks", "", 2, {"cpu.affinity": "0"}),
    Job("pinned to one core, 1 worker", "--native 40 --workers 1", 1, {"cpu.affinity": "0"}),
    Job("500 Mbit", "--head 700 --width 12", 2, {LINK: "500Mbit"}, steps=20),
    Job("100 Mbit", "--head 400 --width 12", 2, {LINK: "100Mbit"}, steps=20),
    Job("300 Mbit and a remote store", "--head 400 --wait-ms 3 --width 12", 2, {LINK: "300Mbit"}, steps=25),
    Job("trap: large gradients on loopback", "--head 1500 --width 8", 2, steps=20),
    Job("trap: decoding with no core to spare", "--native 50", 2),
    Job("trap: crowded workers that wait", "--wait-ms 2 --native 15 --workers 2", 2),
)
