"""Runs each case of a JSON file as traced ranks. They are forked, so that all cases share one import of torch."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from benchmarks.hosts import Network
from benchmarks.launch import run_job


def run_case(folder, scene, nodes, ranks, settings, apart=False, script="observed.py"):
    """Nodes are hosts of their own only where they are `apart`."""

    def enter(rank):
        local = ranks // nodes
        os.environ.update(LOCAL_RANK=str(rank % local), LOCAL_WORLD_SIZE=str(local))

    script = Path(__file__).with_name(script)
    with Network(nodes) if apart else nullcontext() as network:
        run_job(
            script, [scene, folder], folder, ranks=ranks, steps=None, settings=settings, network=network, enter=enter
        )


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name, case in json.loads((root / "cases.json").read_text()).items():
        run_case(root / name, **case)
