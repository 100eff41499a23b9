"""Who this rank is, and the surroundings that are stored with its trace."""

import os
import platform
import re
import socket
from typing import NamedTuple

from stallscope import __version__
from stallscope.schema.records import RankRecord

# An allowlist, so that no token or password reaches a run folder.
_STORED = re.compile(
    r"(NCCL|TORCH_NCCL|GLOO|OMP|MKL|OPENBLAS|PYTORCH)_\w+|CUDA_(VISIBLE_DEVICES|MODULE_LOADING|LAUNCH_BLOCKING)"
)
_NEVER_STORED = re.compile("TOKEN|SECRET|PASS|KEY|AUTH|CREDENTIAL")


class Place(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


def _first_number(default: int, *names: str) -> int:
    return next((int(value) for name in names if (value := os.environ.get(name, "")).isdigit()), default)


def place() -> Place:
    """From torchrun's variables, or else those of srun or mpirun."""
    return Place(
        _first_number(0, "RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"),
        _first_number(1, "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"),
        _first_number(0, "LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"),
        _first_number(1, "LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    )


def stored_environment() -> dict[str, str]:
    names = (name for name in sorted(os.environ) if _STORED.fullmatch(name) and not _NEVER_STORED.search(name))
    return {name: os.environ[name] for name in names}


def new_record(pid: int) -> RankRecord:
    here = place()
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
