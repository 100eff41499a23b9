"""Reserving nodes through a placement group, and calling the actor on each."""

import errno
import os
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.util import accelerators
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stallscope.errors import StallscopeError
from stallscope.schema.records import Failure

from ..failures import failure
from ..node.actor import NodeRunner
from .capacity import ClusterNode

_ACCELERATOR = "accelerator_type:"
_NO_ROOM = ("NO_RESOURCES", "INFEASIBLE")
_LONGEST_PLACEMENT_S = 60


def live_nodes() -> list[ClusterNode]:
    nodes = [
        ClusterNode(
            id=node["NodeID"],
            host=node["NodeManagerHostname"],
            address=node["NodeManagerAddress"],
            cpus=int(node["Resources"].get("CPU", 0)),
            gpus=int(node["Resources"].get("GPU", 0)),
            accelerator=next((key.partition(":")[2] for key in node["Resources"] if key.startswith(_ACCELERATOR)), ""),
            labels=frozenset(f"{key}={value}" for key, value in node.get("Labels", {}).items()),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    return sorted(nodes, key=_by_name)


def _by_name(node: ClusterNode) -> tuple[str, str, str]:
    return node.host, node.address, node.id


def nodes_are_starting() -> bool:
    """Whether an autoscaler is bringing any up. Only its second version tells."""
    status = get_cluster_status(str(ray.get_runtime_context().gcs_address))
    return bool(status.pending_launches or status.pending_nodes)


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


class Demand:
    """Asks an autoscaler for nodes, by a placement group that waits for them. That ends with this process."""

    def __init__(self, count: int, node_type: str | None) -> None:
        self._count, self._node_type = count, node_type or ""
        self._bundle: dict[str, float] = {}
        self._group: PlacementGroup | None = None

    def ask(self, resources: dict[str, float]) -> None:
        """For nodes that each have these free."""
        key, is_label, value = self._node_type.partition("=")
        known = (name for name in vars(accelerators).values() if isinstance(name, str))
        accelerator = next((name for name in known if name.casefold() == key.casefold()), key)
        bundle = resources | ({_ACCELERATOR + accelerator: 0.001} if key and not is_label else {})
        if self._group is None or bundle != self._bundle:
            self.close()
            labels = [{key: value}] * self._count if is_label else None
            self._group = placement_group([bundle] * self._count, "STRICT_SPREAD", bundle_label_selector=labels)
            self._bundle = bundle

    def give_way(self) -> None:
        """Once it is met, it holds what is about to be reserved."""
        if self._group and placement_group_table(self._group)["state"] == "CREATED":
            self.close()

    def close(self) -> None:
        if self._group:
            remove_placement_group(self._group)
        self._group = None


class NodePool:
    """Whole nodes, held until `release`, so that compared trials get the same ones and nothing else runs there."""

    def __init__(self, group: PlacementGroup, candidates: list[ClusterNode], embedded_folder: str | None) -> None:
        self._group = group
        self.members: list[Member] = []
        by_id, places = {node.id: node for node in candidates}, placement_group_table(group)["bundles_to_node_id"]
        for bundle, node_id in sorted(places.items(), key=lambda place: _by_name(by_id[place[1]])):
            node, strategy = (
                by_id[node_id],
                PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle),
            )
            options: dict[str, Any] = {"num_cpus": node.cpus, "num_gpus": node.gpus, "scheduling_strategy": strategy}
            if embedded_folder is None:
                options["runtime_env"] = {"env_vars": {"RAY_worker_niceness": "0"}}  # 15 otherwise
            self.members.append(Member(node, options, embedded_folder))
            self.members[-1].start()

    @classmethod
    def if_free(cls, candidates: list[ClusterNode], count: int, embedded_folder: str | None) -> "NodePool | None":
        """Of `count` of the candidates, or None while other work holds too many. Unlike ones are all taken."""
        alike = [[other.id for other in candidates if other.kind == node.kind] for node in candidates[:count]]
        group = placement_group(
            [{"CPU": node.cpus, "GPU": node.gpus} for node in candidates[:count]],
            "STRICT_SPREAD",
            bundle_label_selector=[{"ray.io/node-id": f"in({','.join(ids)})"} for ids in alike],
        )
        with ExitStack() as undo:
            undo.callback(remove_placement_group, group)
            give_up = time.monotonic() + _LONGEST_PLACEMENT_S
            while not group.wait(2):  # long enough for what has just been released to show as free
                if placement_group_table(group)["stats"]["scheduling_state"] in _NO_ROOM or time.monotonic() > give_up:
                    return None
            pool = cls(group, candidates, embedded_folder)
            undo.pop_all()
        return pool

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
