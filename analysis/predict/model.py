"""A trial as a pipeline that can be changed and replayed."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from stallscope.schema import Settings
from stallscope.settings.kinds import cache_fraction

from ..budget import Budget
from ..trial import Trial
from .cast import Cast, cast_of, recorded_hosts
from .cores import UNLIMITED, core_pools
from .link import link_of
from .loading import batches_of, worker_costs, workers_of
from .network import collectives
from .recording import COMPUTE, INPUT, PYTHON, WAITS, recording_of
from .replay import Pipeline, Rank, Step, replay
from .scenario import LIKELY, Assumptions, Scenario
from .storage import DiskFit, fit_disk

MOST_REPLAY_ERROR = 0.10
_MOST_WARMUP = 5
_CLOSE = 0.01  # of the step
_LINK_ROUNDS = 2
_FEWEST_STEPS = 3
_READ_MS_PER_BYTE = 1e-6  # a guess at the kernel's CPU time for a read that misses the page cache
AS_RECORDED = Scenario()


class Outcome(NamedTuple):
    step_ms: float
    gradients_ms: float  # the wait for them, on the rank that came last
    starved: dict[int, float]  # by recorded rank: run-queue delay over CPU time


class Model:
    """`rank_steps` is how many steps, over all ranks, one replay may take."""

    def __init__(self, trial: Trial, budget: Budget, rank_steps: int = 600) -> None:
        self.recording = recording_of(trial, budget)
        self.recorded_ms = budget.step_ms
        self.link = link_of(self.recording)
        self.threads = self.recording.records[0].get("cpu", {}).get("threads") or 1
        self._costs = worker_costs(self.recording)
        self._rank_steps = rank_steps
        self._casts: dict[object, Cast] = {}
        self._disks: dict[tuple[str, int], DiskFit] = {}
        self._outsiders: dict[int, float] = {}  # by recorded rank: the share of its run-queue delay that they caused
        self._replays = {LIKELY: self._fit_outsiders(self._fit_link())}

    @property
    def replayed_ms(self) -> float:
        return self._replays[LIKELY]

    @property
    def replay_error(self) -> float:
        return self.replayed_ms / self.recorded_ms - 1

    @cached_property
    def doubt(self) -> str | None:
        """Why nothing can be predicted from this trial."""
        trial, budget = self.recording.trial, self.recording.budget
        if blind := next((note for record in trial.ranks.values() for note in record.get("unsupported", [])), None):
            return blind[:1].lower() + blind[1:].rstrip(".") if blind[1:2].islower() else blind.rstrip(".")
        if len(budget.lengths) < _FEWEST_STEPS:
            return f"the run has fewer than {_FEWEST_STEPS} measured steps"
        if not budget.complete:
            return "ranks are missing from the run, so the model cannot see what the others waited for"
        if abs(self.replay_error) > MOST_REPLAY_ERROR:
            return f"the replay misses the recorded step by {self.replay_error:+.0%}: the model lacks part of this job"
        return None

    @cached_property
    def cached_fraction(self) -> float:
        trial = self.recording.trial
        if shares := [share for share in (trial.record.get("cached_fraction") or {}).values() if share is not None]:
            return min(shares)
        return cache_fraction(str(trial.settings.get("storage.cache") or "cold"))

    def shape(self, settings: Settings) -> tuple[int, int] | None:
        """Nodes and ranks on each, or None where that is as recorded."""
        hosts = recorded_hosts(self.recording)
        before = len(hosts), max(map(len, hosts.values()))
        after = int(settings.get("nodes") or before[0]), int(settings.get("ranks_per_node") or before[1])
        return None if after == before else after

    def may_cost(self, cause: str) -> bool:
        """False only where no setting could make this cause matter."""
        sources = {
            "disk_io": ("fetch_storage", "loader_storage", "read", "checkpoint"),
            "preprocess": ("fetch_cpu", "preprocess"),
            "input_other": ("fetch_blocked", "input_other"),
            "h2d": ("h2d",),
            "cuda_context": ("cuda_context",),
        }
        return cause not in sources or self.recording.mean(*sources[cause]) > 0

    def step_ms(self, scenario: Scenario, assumed: Assumptions = LIKELY) -> float:
        """What the replay misses of the recorded step is taken to stay, or to shrink with the step."""
        if assumed not in self._replays:
            self._replays[assumed] = self._run(AS_RECORDED, assumed).step_ms
        before, after = self._replays[assumed], self._run(scenario, assumed).step_ms
        return after + (self.recorded_ms - before) * min(1, after / max(before, 1e-9))

    def _fit_link(self) -> Outcome:
        """Adjusts the link's pace until the replay waits for gradients as long as the run did."""
        outcome, wanted, slope = self._run(AS_RECORDED, LIKELY), self.link.gradients_ms, 1.0
        for _ in range(_LINK_ROUNDS):
            if not wanted or not outcome.gradients_ms or abs(outcome.gradients_ms - wanted) < _CLOSE * self.recorded_ms:
                break
            factor = float(np.clip((wanted / outcome.gradients_ms) ** (1 / slope), 0.5, 2))
            self.link, before = self.link.slowed(factor), outcome
            outcome = self._run(AS_RECORDED, LIKELY)
            slope = float(
                np.clip(np.log(max(outcome.gradients_ms, 1e-9) / before.gradients_ms) / np.log(factor), 0.5, 5)
            )
        return outcome

    def _fit_outsiders(self, alone: Outcome) -> float:
        """Waiting for a core that the job's own threads do not explain is replayed where it was seen.

        Returns the replayed step.
        """
        missing = self.recorded_ms - alone.step_ms
        waited, worked = _starvation(self.recording.series, self.recording.on_gpu)
        seen = waited.sum(axis=1) / np.maximum(worked.sum(axis=1), 1e-9)
        shares = {rank: 1 - own / seen[rank] for rank, own in alone.starved.items() if seen[rank] > own + 0.02}
        if missing < _CLOSE * self.recorded_ms or not shares:
            return alone.step_ms
        self._outsiders = shares
        added = self._run(AS_RECORDED, LIKELY).step_ms - alone.step_ms
        if added <= missing:
            return alone.step_ms + added
        self._outsiders = {rank: share * missing / added for rank, share in shares.items()}
        return self._run(AS_RECORDED, LIKELY).step_ms

    def _run(self, scenario: Scenario, assumed: Assumptions) -> Outcome:
        shape = self.shape(scenario.settings)
        if (key := shape and (shape, assumed.jitter_steps)) not in self._casts:
            self._casts[key] = cast_of(self.recording, shape, assumed.jitter_steps, self._rank_steps)
        cast = self._casts[key]
        warmup = min(_MOST_WARMUP, len(cast.steps))
        replayed = replay(self._pipeline(cast, scenario, assumed, warmup))
        lengths = np.diff(replayed.ends.mean(axis=0))[warmup - 1 :]
        sources = (source for node in cast.nodes for source in node.sources)
        return Outcome(
            float(np.average(lengths, weights=cast.weights)),
            float(replayed.gradient_waits.min(axis=0)[warmup:].mean()),
            dict(zip(sources, replayed.starved, strict=True)),
        )

    def _pipeline(self, cast: Cast, scenario: Scenario, assumed: Assumptions, warmup: int) -> Pipeline:
        """A few steps go ahead of the measured ones, as in a trial, so that the queues start as they did."""
        recording, settings, contended = self.recording, scenario.settings, "runq" not in scenario.without
        order = np.concatenate((np.arange(warmup), np.arange(len(cast.steps))))
        series = {name: values[:, order] for name, values in self._changed(cast, scenario, assumed).items()}
        if "epochs" in series:
            series["epochs"][:, :warmup] = 0
        if len(cast.steps) == len(recording.budget.lengths):
            series["waits"][:, min(1, warmup - 1)] += self._warmup_excess_ms
        across_hosts = (self.shape(settings) or (len(recorded_hosts(recording)),))[0] > 1
        network = collectives(self.link, scenario, assumed, cast.world_size, across_hosts, cast.steps[order])
        reducing = np.array([step.reductions for step in network.traffic])
        series["backward"] = np.maximum(series["backward"] + network.casting_ms * reducing, series["backward"] / 2)

        pools, sizes = core_pools(recording, cast, settings.get("cpu.affinity"))
        workers = workers_of(recording, self._costs, scenario, assumed)
        disks = [self._disk(node.host, assumed.disk) for node in cast.nodes]
        ranks: list[Rank] = []
        for index, node in enumerate(cast.nodes):
            for _ in node.sources:
                own = {name: values[len(ranks)] for name, values in series.items()}
                batches = batches_of(own, disks[index], node.scale, workers)
                counts = own.get("batches", own["waits"] * 0).astype(int)
                columns = (
                    counts,
                    own.get("backlog", counts * 0),
                    *(own[name] for name in ("waits", *COMPUTE, "python")),
                )
                steps = list(map(Step._make, zip(*(column.tolist() for column in columns), strict=True)))
                threads = 0 if recording.on_gpu else self.threads
                ranks.append(Rank(pools[len(ranks)], index, threads, workers, steps, batches))
        sizes = sizes if contended else [UNLIMITED] * len(sizes)
        return Pipeline(ranks, sizes, [disk.credit for disk in disks], network.traffic, network.buckets)

    def _changed(self, cast: Cast, scenario: Scenario, assumed: Assumptions) -> dict[str, np.ndarray]:
        """The cast's times under the scenario. All fixed waits are joined in `waits`, and host code in `python`."""
        without, series = set(scenario.without), dict(cast.series)
        if scenario.settings.get("loader.data") == "synthetic":
            without |= set(INPUT)
        self._change_cache(series, scenario, assumed)
        self._change_compute(series, cast, without)
        for name, part in (("fetch_cpu", "preprocess"), ("fetch_blocked", "input_other")):
            if name in series and part in without:
                series[name] = series[name] * 0
        nothing = np.zeros_like(series["forward"])
        waits = (*WAITS, *INPUT, *(("runq",) if self.recording.on_gpu else ()))
        series["waits"] = sum((series[part] for part in waits if part in series and part not in without), nothing)
        series["python"] = sum((series[part] for part in PYTHON if part not in without), nothing)
        if self._outsiders and "runq" not in without:
            shares = [[self._outsiders.get(source, 0)] for node in cast.nodes for source in node.sources]
            waited, worked = _starvation(cast.series, self.recording.on_gpu)
            slowdown = 1 + np.array(shares) * waited / np.maximum(worked, 1e-9)
            slowed = ("fetch_cpu", *(() if self.recording.on_gpu else (*COMPUTE, "python")))
            series |= {name: series[name] * slowdown for name in slowed if name in series}
        return series

    def _change_cache(self, series: dict[str, np.ndarray], scenario: Scenario, assumed: Assumptions) -> None:
        reads = 1.0
        if "storage.cache" in scenario.settings:
            reads = (1 - cache_fraction(str(scenario.settings["storage.cache"]))) / max(1 - self.cached_fraction, 0.01)
        if "read" in series:
            series["read"] = series["read"] * reads
        if "loader_storage" in scenario.without or scenario.settings.get("loader.data") == "synthetic":
            reads = 0
        if "fetch_bytes" in series and reads != 1:
            in_kernel = np.minimum(
                series["fetch_bytes"] * _READ_MS_PER_BYTE * assumed.guessed_costs, series["fetch_cpu"] * 0.7
            )
            series["fetch_cpu"] = series["fetch_cpu"] + in_kernel * (reads - 1)
            series |= {name: series[name] * reads for name in ("fetch_bytes", "fetch_storage")}

    def _change_compute(self, series: dict[str, np.ndarray], cast: Cast, without: set[str]) -> None:
        if "compute" in without or "straggler" in without:
            recorded = np.sum([self.recording.series[name][:, cast.steps] for name in COMPUTE], axis=0)
            own = np.maximum(sum(series[name] for name in COMPUTE), 1e-9)
            peers = np.minimum(np.quantile(recorded, 0.5, axis=0, method="lower") / own, 1)
            kept = peers * ("compute" not in without) + (1 - peers) * ("straggler" not in without)
            series |= {name: series[name] * kept for name in COMPUTE}

    def _disk(self, host: str, outlook: int) -> DiskFit:
        if (host, outlook) not in self._disks:
            ranks = self.recording.budget.grid.ranks[recorded_hosts(self.recording)[host]].tolist()
            self._disks[host, outlook] = fit_disk(self.recording, ranks, outlook)
        return self._disks[host, outlook]

    @cached_property
    def _warmup_excess_ms(self) -> float:
        """Workers fill their queue while the first steps are slow."""
        warmup_ms = (self.recording.records[0].get("startup_ns", {}).get("warmup") or 0) / 1e6
        return max(0.0, warmup_ms - int(self.recording.budget.grid.steps[0]) * self.recorded_ms)


def _starvation(series: dict[str, np.ndarray], on_gpu: bool) -> tuple[np.ndarray, np.ndarray]:
    """Run-queue delay and CPU time of the threads that the model puts on cores."""
    nothing = np.zeros_like(series["forward"])
    waited, worked = series.get("fetch_runq", nothing), series.get("fetch_cpu", nothing)
    if on_gpu:
        return waited, worked
    return waited + series["runq"], sum((series[name] for name in (*COMPUTE, *PYTHON)), worked)
