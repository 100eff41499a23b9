"""How a job is spread over its ranks: the objects inside a rank's record. A key that is absent was not measured."""

from typing import Literal, Required, TypedDict

from stallscope.schema.facts import Site

# `hsdp` comes with `fsdp` or `fsdp2`. A script that calls collectives by hand has no style.
Style = Literal["ddp", "fsdp", "fsdp2", "hsdp", "zero", "tensor", "pipeline", "deepspeed"]
Role = Literal["replicate", "shard", "tensor", "pipeline"]


class Group(TypedDict, total=False):
    """A process group that the rank belongs to."""

    ranks: Required[list[int]]  # global
    backend: str
    name: str | None  # of its dimension in the script's device mesh
    role: Role | None  # what a parallel style uses it for


class Pipeline(TypedDict, total=False):
    schedule: Required[str]  # the name of its class
    stages: Required[list[int]]  # those that this rank runs, from 0
    stage_count: Required[int]
    microbatches: Required[int]
    parameters: int  # in this rank's stages
    group: str
    site: Site | None


class ShardedModel(TypedDict, total=False):
    """A model under FSDP."""

    model: str
    site: Site | None
    style: Required[Literal["fsdp", "fsdp2"]]
    units: int  # the sets of parameters that are gathered together
    parameter_bytes: int  # before this style shards them
    reshard_after_forward: bool  # whether any unit does
    param_dtype: str  # as they are gathered
    reduce_dtype: str
