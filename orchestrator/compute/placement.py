"""Reserving nodes through a placement group, and calling the actor on each."""

import errno
import os
import threading
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stallscope.errors import StallscopeError
from stallscope.schema.records import Failure

from ..failures import failure
from ..node.actor import NodeRunner
from ..progress import say
from .capacity import ClusterNode


def live_nodes() -> list[ClusterNode]:
    nodes = [
        ClusterNode(
            id=node["NodeID"],
            host=node["NodeManagerHostname"],
            address=node["NodeManagerAddress"],
            cpus=int(node["Resources"].get("CPU", 0)),
            gpus=int(node["Resources"].get("GPU", 0)),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    return sorted(nodes, key=_by_name)


def _by_name(node: ClusterNode) -> tuple[str, str, str]:
    return node.host, node.address, node.id


def has_uploaded_folder() -> bool:
    return "working_dir" in ray.get_runtime_context().runtime_env


def _end_with(raylet: int) -> None:
    """A worker can outlive a killed raylet, and its ranks would then hold their GPUs for ever."""
    while os.getppid() == raylet:
        time.sleep(1)
    os._exit(1)


@ray.remote
class _Actor(NodeRunner):
    def __init__(self, address: str, scratch_parent: str | None) -> None:
        gpus = sorted(map(str, ray.get_gpu_ids()), key=lambda gpu: (len(gpu), gpu))
        super().__init__(address, gpus, scratch_parent)
        threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()


@dataclass
class Member:
    node: ClusterNode
    options: dict[str, Any]
    scratch_parent: str | None
    actor: Any = None

    def start(self) -> None:
        self.actor = _Actor.options(**self.options).remote(self.node.address, self.scratch_parent)  # type: ignore[attr-defined]


class NodePool:
    """Whole nodes, held until `release`, so that compared trials get the same ones and nothing else runs there."""

    def __init__(self, candidates: list[ClusterNode], count: int, embedded_folder: str | None) -> None:
        cpus, gpus = min(node.cpus for node in candidates), min(node.gpus for node in candidates)
        among = {"ray.io/node-id": f"in({','.join(node.id for node in candidates)})"}
        bundles: list[dict[str, float]] = [{"CPU": cpus, "GPU": gpus}] * count
        self._group = placement_group(bundles, "STRICT_SPREAD", bundle_label_selector=[among] * count)
        self.members: list[Member] = []
        try:
            places = self._wait(candidates, count)
        except BaseException:
            self.release()
            raise
        by_id = {node.id: node for node in candidates}
        for bundle, node_id in sorted(places.items(), key=lambda place: _by_name(by_id[place[1]])):
            strategy = PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=bundle)
            options: dict[str, Any] = {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": strategy}
            if embedded_folder is None:
                options["runtime_env"] = {"env_vars": {"RAY_worker_niceness": "0"}}  # 15 otherwise
            self.members.append(Member(by_id[node_id], options, embedded_folder))
            self.members[-1].start()

    def _wait(self, candidates: list[ClusterNode], count: int) -> dict[int, str]:
        waited_s = 0
        while not self._group.wait(1):
            if len(set(candidates) & set(live_nodes())) < count:
                raise StallscopeError("a node left the cluster before the first trial. Try again.")
            if (waited_s := waited_s + 1) % 60 == 5:
                say(f"waiting for {count} whole nodes: other Ray work holds some of their cores or GPUs")
        return placement_group_table(self._group)["bundles_to_node_id"]

    def release(self) -> None:
        if self.members:
            closing = [member.actor.close.remote() for member in self.members]
            ray.wait(closing, num_returns=len(closing), timeout=3)  # one that is busy is cleaned up by its parents
        remove_placement_group(self._group)


def call(
    members: list[Member],
    method: str,
    arguments: list[tuple[Any, ...]] | None = None,
    *,
    patience_s: float | None,
    stop: threading.Event | None = None,
) -> list[Any]:
    """The same method on each member, at once. A member that fails gives a `Broken` in place of its result."""
    arguments = arguments or [()] * len(members)
    calls = [getattr(member.actor, method).remote(*given) for member, given in zip(members, arguments, strict=True)]
    began = time.monotonic()
    while late := ray.wait(calls, num_returns=len(calls), timeout=0.25)[1]:
        if stop and stop.is_set():
            return [Broken(failure("interrupted", "the trial was interrupted"))] * len(members)
        if patience_s and time.monotonic() - began > patience_s:
            break
    return [
        _lost(member, f"it did not answer for {patience_s:g} s") if each in late else _result(member, each)
        for member, each in zip(members, calls, strict=True)
    ]


@dataclass(frozen=True)
class Broken:
    failure: Failure
    gone: bool = False  # its actor is no more


def _lost(member: Member, why: str) -> Broken:
    node = member.node
    return Broken(failure("node_lost", f"lost the node {node.host} ({node.address}): {why}", node.host), gone=True)


def _result(member: Member, reference: Any) -> Any:
    host = member.node.host
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        cause = error.cause
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"the temporary folder of {host} is full. Free some space, or set TMPDIR"
            return Broken(failure("disk_full", message, host))
        if isinstance(cause, StallscopeError):
            first, _, rest = str(cause).partition("\n")
            return Broken(failure("launch", f"on {host}, {first}", host, rest))
        return Broken(failure("launch", f"on {host}, the launcher failed: {cause!r}", host, error.traceback_str))
    except ray.exceptions.RayError as error:
        if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in str(error):
            message = f"{host} ran out of host memory, and Ray ended the trial. Use fewer workers or ranks on it"
            return Broken(failure("host_oom", message, host), gone=True)
        return _lost(member, "its Ray processes have died, or cannot be reached")
