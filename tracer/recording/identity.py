"""Who this rank is, and the surroundings that are stored with its trace."""

import os
import platform
import re
import socket

from stallscope import __version__
from stallscope.schema.records import RankRecord

from .. import place

# An allowlist, so that no token or password reaches a run folder.
_STORED = re.compile(
    r"(NCCL|TORCH_NCCL|GLOO|OMP|MKL|OPENBLAS|PYTORCH)_\w+|CUDA_(VISIBLE_DEVICES|MODULE_LOADING|LAUNCH_BLOCKING)"
)
_NEVER_STORED = re.compile("TOKEN|SECRET|PASS|KEY|AUTH|CREDENTIAL")


def stored_environment() -> dict[str, str]:
    names = (name for name in sorted(os.environ) if _STORED.fullmatch(name) and not _NEVER_STORED.search(name))
    return {name: os.environ[name] for name in names}


def new_record(pid: int) -> RankRecord:
    here = place.current()
    return RankRecord(
        rank=here.rank,
        local_rank=here.local_rank,
        world_size=here.world_size,
        host=socket.gethostname(),
        pid=pid,
        state="running",
        timeline="host",
        backend=None,
        startup_ns={},
        effective={},
        loaders=[],
        models=[],
        versions={"python": platform.python_version(), "stallscope": __version__},
        env=stored_environment(),
        notes=[],
        unsupported=[],
    )
