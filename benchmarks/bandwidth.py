"""Does traffic reach `network.bandwidth`? Measures bus bandwidth under the cap: `python -m benchmarks.bandwidth`."""

import multiprocessing
import os
import socket
import statistics
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.distributed as dist

from benchmarks.hosts import Host, Network
from stallscope.tracer import overrides
from stallscope.tracer.overrides import tcp
from stallscope.units import parse_bandwidth

RATES = ("100Mbit", "500Mbit", "1Gbit", "2Gbit")
TOLERANCE = 0.05
SECONDS_EACH = 0.3
REPEATS = 5


@dataclass(frozen=True)
class Case:
    rate: str
    ranks: int
    congestion: str
    collective: str = "all_reduce"
    nodes: int = 1

    @property
    def sent_share(self) -> float:
        """The bytes that cross the capped link, for each byte of one rank's tensor."""
        if self.collective == "all_reduce":
            return 2 * (self.ranks - 1) / self.ranks
        if self.nodes == 1:
            return (self.ranks - 1) / self.ranks
        return self.ranks // self.nodes * (1 - 1 / self.nodes)


def use_congestion_control(name: str) -> None:
    for fd in tcp.connections():
        with socket.socket(fileno=os.dup(fd)) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, name.encode())


def congestion_controls() -> list[str]:
    """Those of BBR and CUBIC that this user may choose."""
    usable = []
    for name in ("bbr", "cubic"):
        with socket.socket() as probe:
            try:
                probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, name.encode())
                usable.append(name)
            except OSError as error:
                print(f"{name} is left out: {error.strerror}", file=sys.stderr)
    return usable


def rank_main(case: Case, rank: int, port: int, hosts: list[Host], results: multiprocessing.SimpleQueue) -> None:
    local = case.ranks // case.nodes
    place = {"RANK": rank, "WORLD_SIZE": case.ranks, "LOCAL_RANK": rank % local, "LOCAL_WORLD_SIZE": local}
    place |= {"GROUP_RANK": rank // local, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR=hosts[0].address if hosts else "127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME=hosts[0].interface if hosts else "lo")
    if hosts:
        hosts[rank // local].enter()
    overrides.install({"network.bandwidth": case.rate, "cpu.threads": 1}, {})
    dist.init_process_group("gloo")
    use_congestion_control(case.congestion)

    elements = int(parse_bandwidth(case.rate) * SECONDS_EACH / 32 / case.sent_share) // case.ranks * case.ranks
    tensor, received = torch.zeros(elements), torch.zeros(elements)
    times = []
    for _ in range(1 + REPEATS):
        dist.barrier()
        began = time.perf_counter()
        dist.all_reduce(tensor) if case.collective == "all_reduce" else dist.all_to_all_single(received, tensor)
        dist.barrier()
        times.append(time.perf_counter() - began)
    if rank == 0:
        results.put(elements * 32 * case.sent_share / statistics.median(times[1:]))
    time.sleep(0.1)  # lets the last barrier reach every rank
    os._exit(0)


def measure(case: Case) -> float:
    """Bits per second over the capped link."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ExitStack() as stack:
        hosts = stack.enter_context(Network(case.nodes)).hosts if case.nodes > 1 else []
        ranks = [context.Process(target=rank_main, args=(case, r, port, hosts, results)) for r in range(case.ranks)]
        for process in ranks:
            process.start()
            stack.callback(process.kill)
        for process in ranks:
            process.join(60)
            if process.exitcode != 0:
                raise SystemExit(f"a rank of {case} failed")
    return results.get()


def main() -> int:
    controls = congestion_controls()
    cases = [Case(rate, ranks, control) for control in controls for ranks in (2, 4) for rate in RATES]
    cases.append(Case("500Mbit", 4, controls[-1], "all_to_all"))
    if reason := Network.unavailable():
        print(f"two nodes are left out: {reason}", file=sys.stderr)
    else:
        cases += [Case("500Mbit", 4, controls[-1], collective, 2) for collective in ("all_reduce", "all_to_all")]

    print(f"{'collective':<11} {'nodes':>5} {'ranks':>5} {'TCP':<6} {'asked':>8} {'Mbit/s':>8} {'error':>7}")
    missed = 0
    for case in cases:
        reached = measure(case)
        error = reached / parse_bandwidth(case.rate) - 1
        miss = case.collective == "all_reduce" and abs(error) > TOLERANCE
        missed += miss
        row = f"{case.collective:<11} {case.nodes:>5} {case.ranks:>5} {case.congestion:<6} {case.rate:>8}"
        print(f"{row} {reached / 1e6:>8.1f} {error:>+7.1%}" + "  MISSED" * miss, flush=True)
    print(f"target: all-reduce within {TOLERANCE:.0%}: {'missed' if missed else 'met'}")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
