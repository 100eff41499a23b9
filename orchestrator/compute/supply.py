"""Getting nodes for a plan: waiting for them to join or to come free, and asking an autoscaler for more."""

import time
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass

from stallscope.errors import InputError

from ..progress import say
from ..sweep.plan import Plan, counted
from .capacity import ClusterNode, Prospects, choices, gpus_needed, nodes_needed, refusal, suitable
from .placement import Demand, NodePool, live_nodes, nodes_are_starting

DUE_NODES_S = 900  # a worker installs torch before it joins
UNKNOWN_NODES_S = 15  # long enough for an autoscaler to notice a demand


@dataclass(frozen=True)
class Obstacle:
    reason: str  # the refusal, once the time is up
    waiting: str
    will_pass: bool  # as far as is known
    final: bool = True  # else the nodes that are there are taken once the time is up


class Supply:
    """`wait_s` is None to wait for as long as there is a prospect of nodes. `lost` nodes may yet be listed as alive."""

    def __init__(
        self, prospects: Prospects, wait_s: float | None, embedded_folder: str | None, lost: Collection[str]
    ) -> None:
        self._lost = lost
        self._prospects, self._wait_s, self._embedded_folder = prospects, wait_s, embedded_folder
        self._starting_s = 0.0  # the time into the wait at which nodes were last seen starting

    def reserve(self, plan: Plan, kinds: Collection[str], earlier_hosts: Collection[str]) -> tuple[NodePool, list[str]]:
        """Nodes for as many of the plan's lanes as there is room for, and notes on them.

        `kinds` are those that the run's earlier trials had, to which it must keep.
        """
        began, said = time.monotonic(), None
        with closing(Demand(nodes_needed(plan), plan.node_type)) as demand:
            while True:
                waited_s, nodes = time.monotonic() - began, [node for node in live_nodes() if node.id not in self._lost]
                if (obstacle := self._shortage(nodes, plan, kinds)) and nodes_are_starting():
                    self._starting_s = waited_s
                if obstacle and (obstacle.final or waited_s < self._patience_s(obstacle)):
                    wanted = self._least_resources(nodes, plan, waited_s)
                else:
                    demand.give_way()
                    options = choices([node for node in nodes if not kinds or node.kind in kinds], plan, earlier_hosts)
                    if pool := self._first_free(options, plan):
                        return pool, [obstacle.reason] if obstacle else []
                    obstacle, wanted = _busy(plan), {"CPU": options[0][0].cpus, "GPU": options[0][0].gpus}
                if waited_s >= self._patience_s(obstacle) and obstacle.final:
                    raise InputError(obstacle.reason)
                if said != (said := obstacle.waiting):
                    say(obstacle.waiting)
                demand.ask(wanted)
                time.sleep(0.5)

    def _patience_s(self, obstacle: Obstacle) -> float:
        if self._wait_s is not None:
            return self._wait_s
        if obstacle.will_pass:
            return DUE_NODES_S
        if self._prospects.due and not self._starting_s:
            return 0
        return min(DUE_NODES_S, self._starting_s + UNKNOWN_NODES_S * (1 + obstacle.final))

    def _shortage(self, nodes: list[ClusterNode], plan: Plan, kinds: Collection[str]) -> Obstacle | None:
        prospects, needed = self._prospects, nodes_needed(plan)
        more_are_due = len(nodes) < (prospects.due or 0)
        may_grow = (more_are_due or prospects.autoscales) and needed <= (prospects.most or needed)
        like = [node for node in nodes if not kinds or node.kind in kinds]
        joining = f"waiting for nodes to join: {len(suitable(like, plan))} of {needed} are there"
        if reason := refusal(like, plan, self._embedded_folder is not None):
            if not kinds:
                return Obstacle(reason, joining, may_grow)
            reason = f"the run's trials had nodes with {' or '.join(kinds)}, and others would not be comparable"
            return Obstacle(f"{reason}. Add {counted(needed, 'such node')}, or start anew.", joining, may_grow)
        if kinds or plan.node_type or not gpus_needed(plan) or any(node.gpus for node in nodes):
            return None
        waiting = "waiting for GPU workers to join. For a job without GPUs, set network.backend to gloo"
        if prospects.gpus:
            reason = "none of the cluster's GPU workers has joined. Raise --wait, or set network.backend to gloo."
            return Obstacle(reason, waiting, may_grow)
        if more_are_due or (prospects.due is None and len(nodes) == 1 and self._embedded_folder is None):
            reason = "it ran without GPUs, as no GPU worker had joined the cluster"
            return Obstacle(reason, waiting, more_are_due, final=False)
        return None

    def _least_resources(self, nodes: list[ClusterNode], plan: Plan, waited_s: float) -> dict[str, float]:
        """Where nothing says whether the cluster can have GPUs, an autoscaler is asked for them first."""
        has_gpus = any(node.gpus for node in nodes) or self._prospects.gpus
        if has_gpus is None:
            has_gpus = waited_s < self._starting_s + UNKNOWN_NODES_S
        return {"GPU": gpus_needed(plan)} if has_gpus and gpus_needed(plan) else {"CPU": 1}

    def _first_free(self, options: list[list[ClusterNode]], plan: Plan) -> NodePool | None:
        size = nodes_needed(plan)
        for candidates in options:
            for lanes in range(min(plan.parallel, plan.repeats, len(candidates) // size), 0, -1):
                if pool := NodePool.if_free(candidates, lanes * size, self._embedded_folder):
                    return pool
        return None


def _busy(plan: Plan) -> Obstacle:
    needed = counted(nodes_needed(plan), "whole node")
    why = "other Ray work holds some of their cores or GPUs"
    return Obstacle(
        f"this needs {needed}, and {why}. Try again, or raise --wait.", f"waiting for {needed}: {why}", True
    )
