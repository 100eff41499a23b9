"""Forks ranks from this process, with no Ray and no torchrun, so that a benchmark can put each where it likes."""

import atexit
import gc
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
import torch._dynamo  # every optimizer imports it, which takes longer than a short trial
import torch.distributed

from benchmarks.hosts import Network
from stallscope import __version__
from stallscope import settings as setting_table
from stallscope.host.sampler import NodeSampler
from stallscope.schema import FORMAT, Settings
from stallscope.schema.records import RankSpec, RunRecord, TrialRecord
from stallscope.store import spool as spools
from stallscope.store.files import create_run, write_json
from stallscope.store.layout import RunFolder, TrialFolder
from stallscope.tracer.process import ending, script
from stallscope.tracer.process.rank import run_rank

Enter = Callable[[int], object]
Program = Callable[[RankSpec], object]


def run_job(
    path: Path | str,
    args: Sequence[object],
    out: Path,
    *,
    ranks: int = 2,
    steps: int | None = 40,
    warmup: int | None = None,
    settings: Settings | None = None,
    network: Network | None = None,
    enter: Enter = lambda rank: None,
    program: Program = run_rank,
    timeout_s: float = 120,
) -> list[int]:
    """Add one trial to the run folder `out`, and return the ranks' exit codes. Calling again adds a repeat.

    Ranks are dealt out in blocks over the hosts of `network`. `enter(rank)` runs in each before the script does:
    join a cgroup there, or pin to a core. `program=untraced` runs the script without the tracer.
    """
    chosen, words = settings or {}, [str(word) for word in args]
    trial = _new_trial(out, str(path), words, chosen, ranks)
    with tempfile.TemporaryDirectory(prefix="stallscope-") as spool:
        words = setting_table.script_args(words, chosen)
        spec = RankSpec(str(path), spool, words, steps=steps, warmup=warmup, settings=chosen)
        store, port = _host_store(network)

        def become(rank: int) -> None:
            _redirect_output(trial.log(rank))
            _join(rank, ranks, port, network)
            os.environ.update(setting_table.environment(chosen))
            enter(rank)
            program(spec)

        pids = {rank: _fork(become, rank) for rank in range(ranks)}
        sampler = NodeSampler(pids)
        sampler.start()
        try:
            codes = _wait(pids, timeout_s)
        finally:
            sampler.stop()
            for pid in (store, *pids.values()):
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
        spools.collect(Path(spool), trial)
        sampler.save(trial)
        return [spools.exit_code(Path(spool), rank, codes[rank]) for rank in range(ranks)]


def untraced(spec: RankSpec) -> None:
    script.run_as_main(spec)
    ending.leave(0)


def _new_trial(out: Path, path: str, args: list[str], settings: Settings, ranks: int) -> TrialFolder:
    run = RunFolder(out)
    if not run.record.exists():
        configs = [{"id": "c00", "settings": settings}]
        create_run(
            out, RunRecord(format=FORMAT, version=__version__, source="trace", script=path, args=args, configs=configs)
        )
    repeat = len(run.trials())
    trial = run.trial(f"c00-r{repeat}")
    write_json(trial.record, TrialRecord(id=trial.path.name, config="c00", repeat=repeat, ranks=ranks))
    trial.log(0).parent.mkdir()
    return trial


def _fork(action: Callable[..., None], *args: object) -> int:
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            gc.freeze()  # the caller's open files and exit handlers are not the child's
            atexit._clear()
            action(*args)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    with suppress(OSError):
        os.setpgid(pid, pid)
    return pid


def _host_store(network: Network | None) -> tuple[int, int]:
    """The rendezvous, hosted ahead of the ranks as torchrun's agent does it."""
    ours, theirs = socket.socketpair()

    def serve() -> None:
        ours.close()
        _redirect_output(Path(os.devnull))
        if network:
            network.hosts[0].enter()
        listener = socket.create_server((_master(network), 0))
        port = listener.getsockname()[1]
        theirs.send(str(port).encode())
        store = torch.distributed.TCPStore(
            _master(network), port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        while store:
            time.sleep(1)
            if os.getppid() != parent:
                return

    parent = os.getpid()
    with ours, theirs:
        return _fork(serve), int(ours.recv(16))


def _master(network: Network | None) -> str:
    return network.hosts[0].address if network else "127.0.0.1"


def _redirect_output(log: Path) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT, 0o644)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    sys.stdout, sys.stderr = (open(stream, "w", buffering=1, closefd=False) for stream in (1, 2))  # noqa: SIM115


def _join(rank: int, ranks: int, port: int, network: Network | None) -> None:
    per_host = ranks // len(network.hosts) if network else ranks
    if host := network and network.hosts[rank // per_host]:
        host.enter()
    variables = {
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": rank % per_host,
        "LOCAL_WORLD_SIZE": per_host,
        "MASTER_ADDR": _master(network),
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "GLOO_SOCKET_IFNAME": host.interface if host else "lo",
        "OMP_NUM_THREADS": 1,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)


def _wait(pids: dict[int, int], timeout_s: float) -> dict[int, int]:
    """Like torchrun, this ends the other ranks once one has failed."""
    codes: dict[int, int] = {}
    give_up = time.monotonic() + timeout_s
    while len(codes) < len(pids):
        time.sleep(0.05)
        for rank in pids.keys() - codes.keys():
            if time.monotonic() > give_up:
                os.kill(pids[rank], signal.SIGKILL)
            ended, status = os.waitpid(pids[rank], os.WNOHANG)
            if ended:
                codes[rank] = os.waitstatus_to_exitcode(status)
                give_up = min(give_up, time.monotonic() + 1) if codes[rank] else give_up
    return codes
