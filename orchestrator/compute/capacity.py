"""Whether a cluster's nodes can hold a plan's shapes."""

import os
from collections import Counter
from dataclasses import dataclass, replace

from stallscope.schema import Settings
from stallscope.schema.records import ConfigRecord
from stallscope.settings import normalise, parse_settings, shape

from ..sweep.plan import Plan


@dataclass(frozen=True)
class ClusterNode:
    id: str
    host: str
    address: str
    cpus: int
    gpus: int


def local_gpus() -> int:
    """How many GPUs a script would see on this machine. NVML creates no CUDA context."""
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return count
    return min(count, sum(1 for each in visible.split(",") if each.strip() not in ("", "-1")))


def nodes_needed(plan: Plan) -> int:
    return max(shape(config["settings"])[0] for config in plan.configs)


def with_ranks(plan: Plan, ranks_per_node: int) -> Plan:
    """The plan with this number in each config that has none."""
    filled = (
        normalise(parse_settings({"ranks_per_node": ranks_per_node, **each["settings"]}))[0] for each in plan.configs
    )
    return replace(plan, configs=[ConfigRecord(id=each["id"], settings=next(filled)) for each in plan.configs])


def _gpus_needed(settings: Settings) -> int:
    """NCCL takes one GPU for each rank. Under gloo ranks may share a GPU, or have none."""
    free_of_gpus = settings.get("network.backend") == "gloo" or "env.CUDA_VISIBLE_DEVICES" in settings
    return 0 if free_of_gpus else shape(settings)[1]


def suitable(nodes: list[ClusterNode], plan: Plan) -> list[ClusterNode]:
    """GPU nodes where there are any. Cores set no limit: more ranks or workers than cores is a valid experiment."""
    needed = max(_gpus_needed(config["settings"]) for config in plan.configs)
    with_gpus = [node for node in nodes if node.gpus]
    if with_gpus and (needed or len(with_gpus) >= nodes_needed(plan)):
        return [node for node in with_gpus if node.gpus >= needed]
    return [node for node in nodes if node.cpus]


def refusal(nodes: list[ClusterNode], plan: Plan, embedded: bool) -> str | None:
    wanted = nodes_needed(plan)
    if len(suitable(nodes, plan)) >= wanted:
        return None
    gpus = max(_gpus_needed(config["settings"]) for config in plan.configs) if any(n.gpus for n in nodes) else 0
    need = f"{wanted} node{'s' * (wanted > 1)}" + (
        f" with {gpus} GPU{'s' * (gpus > 1)}, one for each rank" if gpus else ""
    )
    kinds = Counter((node.cpus, node.gpus) for node in nodes).items()
    have = ", ".join(f"{n} node{'s' * (n > 1)} (cores: {cpus}, GPUs: {gpus})" for (cpus, gpus), n in kinds)
    if len(nodes) >= wanted and gpus:
        fix = "Lower ranks_per_node, or set network.backend to gloo to let ranks share a GPU."
    else:
        fix = "Lower nodes, or " + ("give a cluster with --cluster or --address." if embedded else "add nodes.")
    return f"this needs {need}, and {'the embedded Ray' if embedded else 'the cluster'} has {have or 'none'}. {fix}"
