"""What a launched process hands down to the ranks that its script starts."""

import os
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter_ns

from stallscope.host.machine import allowed_cores
from stallscope.schema.records import RankSpec

from ...place import Place, current

ENOUGH = signal.SIGURG  # a rank tells its parent that the script need not go on. It harms no process without a handler

# A launcher adds what it has set up in this interpreter and a new one needs too. They must be picklable.
preparations: list[Callable[[], None]] = []


@dataclass(frozen=True)
class Lineage:
    """Its defaults describe this process as it was launched, so make it before the script or a setting changes that."""

    spec: RankSpec
    pid: int = field(default_factory=os.getpid)
    place: Place = field(default_factory=current)
    cores: list[int] = field(default_factory=allowed_cores)
    agent_port: str | None = field(default_factory=lambda: os.environ.get("MASTER_PORT"))
    started_ns: int = field(default_factory=perf_counter_ns)
    startup_ns: dict[str, int | None] = field(default_factory=dict)
    preparations: list[Callable[[], None]] = field(default_factory=preparations.copy)

    def choose_store(self, init_method: str | None) -> None:
        """The launcher hosts the rendezvous, and tells rank 0 not to. That is wrong where the script names a port."""
        by_address = (init_method or "").startswith("tcp://")
        port = str(init_method).partition("?")[0].rpartition(":")[2] if by_address else os.environ.get("MASTER_PORT")
        if port != self.agent_port:
            os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
