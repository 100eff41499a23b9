"""Writes a run folder of made-up traces with a planted fault. It is labelled as synthetic, and so is its report."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from stallscope import __version__
from stallscope.errors import InputError
from stallscope.schema import FORMAT, Settings
from stallscope.schema.tables import STEP_PARTS
from stallscope.store.files import create_run, write_json
from stallscope.store.layout import TrialFolder
from stallscope.store.parquet import write_table

LABEL = "These traces are synthetic: they were made up, not measured."
WARMUP = 5
RANKS_PER_HOST = 8
GRADIENT_BYTES = 85_000_000
FAULTS = {  # a cause, and the column that it is planted in
    "disk_io": "fetch_storage_ns",
    "preprocess": "fetch_cpu_ns",
    "straggler": "backward_ns",
    "cpu_contention": "runq_ns",
    "host": "host_ns",
}
_FETCH = ("fetch_cpu_ns", "fetch_runq_ns", "fetch_storage_ns", "fetch_blocked_ns")
_YEAR_2026_NS = 1_767_225_600 * 10**9


@dataclass(frozen=True)
class Job:
    """One config. Times are per step."""

    settings: Settings = field(default_factory=dict)
    ranks: int = 2
    batch: int = 16
    compute_ms: float = 50
    network_ms: float = 2
    faults_ms: dict[str, float] = field(default_factory=dict)  # by cause
    faulty_rank: int | None = None  # None: all of them
    workers: int = 2
    rank_memory_bytes: int = 400_000_000
    without_effect: tuple[str, ...] = ()
    noise: float = 0.01  # between repeats


def write_run(path: Path, jobs: Sequence[Job], steps: int = 60, repeats: int = 1, seed: int = 0) -> Path:
    """`steps` are measured steps, after the warm-up."""
    configs = [{"id": f"c{number:02d}", "settings": job.settings} for number, job in enumerate(jobs)]
    record = {"format": FORMAT, "version": __version__, "source": "synthetic", "script": "synthetic", "args": []}
    run, random = create_run(path, {**record, "configs": configs}), np.random.default_rng(seed)
    for config, job in zip(configs, jobs, strict=True):
        for repeat in range(repeats):
            name = f"{config['id']}-r{repeat}"
            _write_trial(run.trial(name), job, WARMUP + steps, random)
            trial = {"id": name, "config": config["id"], "repeat": repeat, "ranks": job.ranks, "status": "ok"}
            write_json(run.trial(name).record, {**trial, "notes": [LABEL]})
    return path


def _simulate(job: Job, steps: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    """Rank x step nanoseconds. Ranks leave each all-reduce together, one transfer after the last has arrived."""
    pace, shape = 1 + job.noise * random.standard_normal(), (job.ranks, steps)

    def about(milliseconds: float, size: tuple[int, ...] = shape) -> np.ndarray:
        return (milliseconds * 1e6 * pace * random.lognormal(0, 0.02, size)).astype(np.int64)

    names = [*_FETCH, *(part.name for part in STEP_PARTS if not part.gpu_only)]
    times = {name: np.zeros(shape, np.int64) for name in names}
    for name, share in (("forward_ns", 0.3), ("backward_ns", 0.6), ("optimizer_ns", 0.1), ("host_ns", 0.01)):
        times[name] = about(share * job.compute_ms)
    times["fetch_cpu_ns"] = about(0.004 * job.compute_ms)
    for cause, milliseconds in job.faults_ms.items():
        rows = slice(None) if job.faulty_rank is None else job.faulty_rank
        times[FAULTS[cause]][rows] += about(milliseconds)[rows]
    times["data_ns"] = sum(times[name] for name in _FETCH)
    before = sum(times[name] for name in ("data_ns", "forward_ns", "backward_ns", "runq_ns", "host_ns"))
    lead = before + np.pad(times["optimizer_ns"][:, :-1], ((0, 0), (1, 0)))
    if job.ranks > 1:
        times["comm_ns"] = lead.max(axis=0) - lead + about(job.network_ms, (steps,))
    length = before + times["comm_ns"] + times["optimizer_ns"]
    skew = random.integers(0, 10**10, -(-job.ranks // RANKS_PER_HOST)).repeat(RANKS_PER_HOST)[: job.ranks, None]
    start = _YEAR_2026_NS + skew + length.cumsum(axis=1) - length  # no two hosts' clocks agree
    return times | {"step_ns": length, "start_ns": start, "lead_ns": lead, "arrival_ns": start + before}


def _write_trial(trial: TrialFolder, job: Job, steps: int, random: np.random.Generator) -> None:
    times, numbers = _simulate(job, steps, random), np.arange(steps)
    zeros = np.zeros(steps, np.int64)
    gradients = {"group": ["0"] * steps, "kind": ["gradients"] * steps, "seq": numbers, "runq_ns": zeros}
    gradients |= {"group_size": zeros + job.ranks, "payload_bytes": zeros + GRADIENT_BYTES}
    batches = {"loader": zeros, "worker": numbers % job.workers if job.workers else zeros - 1, "wait_runq_ns": zeros}
    batches |= {"first": numbers < job.workers, "major_faults": zeros, "batch_bytes": zeros + 600_000 * job.batch}
    for rank in range(job.ranks):
        own = {name: values[rank] for name, values in times.items()}
        row = {"rank": zeros + rank, "step": numbers}
        fetch, lead, arrival = {name: own.pop(name) for name in _FETCH}, own.pop("lead_ns"), own.pop("arrival_ns")
        counts = {"samples": zeros + job.batch, "validation_ns": zeros, "write_bytes": zeros, "read_bytes": zeros}
        write_table(trial.table("steps", rank), "steps", row | own | counts | {"warmup": numbers < WARMUP})
        wait = {"start_ns": own["start_ns"], "fetch_start_ns": own["start_ns"], "wait_ns": own["data_ns"]}
        read = {"read_bytes": fetch["fetch_storage_ns"] // 20}
        write_table(trial.table("batches", rank), "batches", row | batches | fetch | wait | read)
        if job.ranks > 1:
            exposure = {"start_ns": arrival, "lead_ns": lead, "exposed_ns": own["comm_ns"]}
            write_table(trial.table("collectives", rank), "collectives", row | gradients | exposure)
        write_json(trial.rank_record(rank), _rank_record(job, rank, int(own["step_ns"][:WARMUP].sum())))
    for first in range(0, job.ranks, RANKS_PER_HOST):
        _write_host(trial, _host(first), int(times["start_ns"][first, 0]), int(times["step_ns"][first].sum()))


def _host(rank: int) -> str:
    return f"made-up-{rank // RANKS_PER_HOST:03d}"


def _write_host(trial: TrialFolder, host: str, start_ns: int, length_ns: int) -> None:
    seconds = range(length_ns // 10**9 + 2)
    per_second = {"cpu_busy_s": 10.0, "cpu_iowait_s": 0.0, "shm_used_bytes": 0.0, "swap_used_bytes": 0.0}
    rows = [(host, start_ns + at * 10**9, name, "", at * rate) for at in seconds for name, rate in per_second.items()]
    columns = dict(zip(("host", "time_ns", "metric", "name", "value"), zip(*rows, strict=True), strict=True))
    write_table(trial.samples(host), "samples", columns)
    cores = dict.fromkeys(("logical_cores", "physical_cores", "allowed_cores"), 64)
    machine = {"host": host, "cpu_model": "a made-up CPU", **cores, "memory_bytes": 2**39, "shm_bytes": 2**36}
    write_json(trial.machine(host), machine)


def _rank_record(job: Job, rank: int, warmup_ns: int) -> dict:
    loader = {"kind": "DataLoader", "dataset": "MadeUp", "trains": True, "shards": job.ranks, "batch_size": job.batch}
    loader |= {"num_workers": job.workers, "prefetch_factor": 2 if job.workers else None, "epochs": 1}
    loader |= {"dataset_size": 2**22, "batches_per_epoch": 2**22 // job.ranks // job.batch}
    effective = {key: {"value": value, "applied": True, "note": None} for key, value in job.settings.items()}
    for key in job.without_effect:
        effective[key] |= {"applied": False, "note": "there is nothing here for it to change"}
    return {
        "rank": rank,
        "local_rank": rank % RANKS_PER_HOST,
        "world_size": job.ranks,
        "host": _host(rank),
        "state": "stopped",
        "timeline": "host",
        "backend": "gloo",
        "startup_ns": {"import": 2 * 10**9, "setup": 4 * 10**8, "rendezvous": 10**8, "warmup": warmup_ns},
        "effective": effective,
        "loaders": [loader],
        "models": [{"model": "MadeUp", "gradient_bytes": GRADIENT_BYTES}],
        "cpu": {"affinity": list(range(64)), "threads": 1, "quota": None, "run_queue_seen": True},
        "memory": {"end": {"pss_bytes": job.rank_memory_bytes, "workers_pss_bytes": 0, "workers": job.workers}},
    }


def grid_of(configs: int) -> list[Job]:
    """A sweep in which workers hide the decoding, a narrow link costs time, and pinning reaches nothing."""
    links = {"unlimited": 2, "40Gbit": 10, "25Gbit": 18, "10Gbit": 50, "5Gbit": 110}
    jobs = []
    for number in range(configs):
        workers, link, pin = number // 10, list(links)[number // 2 % 5], bool(number % 2)
        settings: Settings = {"loader.num_workers": workers, "network.bandwidth": link, "memory.pin": pin}
        decoding = {"preprocess": max(0, 120 / workers - 40) if workers else 120}
        memory = (400 + 150 * workers) * 10**6
        void = ("memory.pin",) * pin
        jobs.append(Job(settings, 2, 16, 50, links[link], decoding, None, workers, memory, void))
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--fault", choices=FAULTS, default="disk_io", help="planted in one rank, two thirds of the way")
    parser.add_argument("--configs", type=int, help="write a sweep of this many 2-rank configs instead")
    args = parser.parse_args()
    one = Job(ranks=args.ranks, faults_ms={args.fault: 40}, faulty_rank=args.ranks * 2 // 3)
    try:
        write_run(args.out, grid_of(args.configs) if args.configs else [one], args.steps, args.repeats)
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
