"""Runs each case of a JSON file as traced ranks. They are forked, so that all cases share one import of torch."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import torch._dynamo  # noqa: F401

from benchmarks.hosts import Host
from stallscope.schema.records import RankSpec
from stallscope.tracer.rank import run_rank

SCRIPT = str(Path(__file__).with_name("observed.py"))


def start_rank(folder, case, rank, port):
    if pid := os.fork():
        return pid
    signal.alarm(100)
    ranks = case["ranks"]
    local = ranks // case["nodes"]
    place = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": rank % local, "LOCAL_WORLD_SIZE": local}
    place |= {"GROUP_RANK": rank // local, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    if hosts := [Host(**host) for host in case.get("hosts", [])]:
        hosts[rank // local].enter()
        place |= {"MASTER_ADDR": hosts[0].address, "GLOO_SOCKET_IFNAME": hosts[0].interface}
    os.environ.update({name: str(value) for name, value in place.items()})
    run_rank(RankSpec(SCRIPT, str(folder), [case["scene"], str(folder)], settings=case["settings"]))


def main(root):
    for name, case in json.loads((root / "cases.json").read_text()).items():
        (root / name).mkdir()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        for pid in [start_rank(root / name, case, rank, port) for rank in range(case["ranks"])]:
            os.waitpid(pid, 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
