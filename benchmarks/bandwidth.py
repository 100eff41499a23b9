"""Does traffic reach `network.bandwidth`? Measures bus bandwidth under the cap: `python -m benchmarks.bandwidth`."""

import functools
import os
import socket
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.hosts import Network
from benchmarks.launch import run_job
from stallscope.schema.records import RankSpec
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


def rank_main(case: Case, result: Path, spec: RankSpec) -> None:
    overrides.install(spec.settings, {})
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
    if dist.get_rank() == 0:
        result.write_text(str(elements * 32 * case.sent_share / statistics.median(times[1:])))
    time.sleep(0.1)  # lets the last barrier reach every rank
    os._exit(0)


def measure(case: Case) -> float:
    """Bits per second over the capped link."""
    with tempfile.TemporaryDirectory() as folder, Network(case.nodes) if case.nodes > 1 else nullcontext() as network:
        result = Path(folder, "result")
        program = functools.partial(rank_main, case, result)
        capped = {"network.bandwidth": case.rate}
        if any(
            run_job(
                __file__, [], Path(folder, "run"), ranks=case.ranks, settings=capped, network=network, program=program
            )
        ):
            raise SystemExit(f"a rank of {case} failed:\n" + "".join(map(Path.read_text, Path(folder).rglob("*.log"))))
        return float(result.read_text())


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
