"""What a machine does to ranks that compute on its CPU: a hypervisor steals time, and a shared core slows down."""

from collections import Counter
from functools import cached_property

import numpy as np

from ..data.nodes import NodeUse, node_use
from ..data.trial import StoredTrial
from .budget import Budget
from .culprit import hosts_of
from .persistence import leads_ms

PHASES = ("forward", "backward", "optimizer")
_MOST_SLOWDOWN = 1  # a core that runs two hyperthreads gives each at least half of its speed
_ALIKE = 1 / 3  # of the slowdown must show in every phase
_SPELL_MS = 60_000  # a core that is slow for longer is worth leaving, whatever slows it
_FEWEST_LATE_STEPS = 10


def stolen_shares(nodes: NodeUse) -> dict[str, float]:
    """By host: of the time that its cores wanted to run, the share that the hypervisor gave to others."""
    busy = nodes.growth("cpu_busy_s")
    stolen = nodes.growth("cpu_steal_s").items()
    return {key[0]: lost / (lost + busy[key]) for key, lost in stolen if lost > 0 and busy.get(key, 0) > 0}


class MachineNoise:
    """Neither reaches a GPU's kernels, so there it explains nothing."""

    def __init__(self, trial: StoredTrial, budget: Budget) -> None:
        self._trial, self._budget = trial, budget
        self._on_cpu = all(record.get("timeline") != "device" for record in trial.ranks.values())

    def explains_lead(self, position: int, lead_ms: float) -> bool:
        """For a rank that led throughout. A short trial can lie wholly within one slow spell of a core."""
        if not self._on_cpu:
            return False
        if self._stolen_ms >= lead_ms:
            return True
        if self._budget.lengths.sum() > _SPELL_MS or not self._shares_cores:
            return False
        lead = self._total_lead[position]
        steps = np.flatnonzero(lead >= np.median(lead))
        ranks = np.full(len(steps), position)
        return self._slowdown(ranks, steps) <= _MOST_SLOWDOWN and self.all_phases_slower(ranks, steps)

    def explains_steps(self, slowest: np.ndarray, late_ms: np.ndarray) -> bool:
        """For the steps in which the slowest rank was late."""
        if not self._on_cpu:
            return False
        if self._stolen_ms >= late_ms.mean():
            return True
        steps = np.flatnonzero(late_ms)
        if not self._shares_cores or self._slowdown(slowest[steps], steps) > _MOST_SLOWDOWN:
            return False
        return len(steps) < _FEWEST_LATE_STEPS or self.all_phases_slower(slowest[steps], steps)

    def all_phases_slower(self, ranks: np.ndarray, steps: np.ndarray) -> bool:
        """The optimizer does the same work in every step and on every rank, so it shows the speed of the core."""
        least = _ALIKE * self._slowdown(ranks, steps)
        phases = [self._budget.recorded.get(name) for name in PHASES]
        return all(times is not None and _slowdown(times, leads_ms(times), ranks, steps) >= least for times in phases)

    def _slowdown(self, ranks: np.ndarray, steps: np.ndarray) -> float:
        return _slowdown(self._budget.own["compute"], self._total_lead, ranks, steps)

    @cached_property
    def _total_lead(self) -> np.ndarray:
        return leads_ms(self._budget.own["compute"])

    @cached_property
    def _nodes(self) -> NodeUse:
        return node_use(self._trial)

    @cached_property
    def _stolen_ms(self) -> float:
        """Per step, from all the ranks of the host that lost most. The others can wait for each of them in turn."""
        ranks = Counter(hosts_of(self._trial, self._budget))
        shares = stolen_shares(self._nodes).items()
        return self._budget.step_ms * max((share * ranks[host] for host, share in shares), default=0)

    @cached_property
    def _shares_cores(self) -> bool:
        """On a virtual machine, which has had time stolen since it started, or with hyperthreads."""
        threads = ((each.get("logical_cores") or 0, each.get("physical_cores")) for each in self._trial.machines)
        hyperthreads = any(logical > (physical or logical) for logical, physical in threads)
        return hyperthreads or any(self._nodes.peaks("cpu_steal_s").values())


def _slowdown(times_ms: np.ndarray, lead_ms: np.ndarray, ranks: np.ndarray, steps: np.ndarray) -> float:
    """The median lead in these cells, as a share of the peers' time."""
    lead = lead_ms[ranks, steps]
    return float(np.median(lead / np.maximum(times_ms[ranks, steps] - lead, 1e-6)))
