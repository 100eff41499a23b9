"""The settings of FSDP: whether it frees gathered parameters after forward, and the dtype of its reductions."""

import dataclasses
import functools
import inspect
import sys
from typing import Any

import torch

from ..probes.styles.fsdp import Fsdp, Fsdp2, units_of
from ..recording.imports import after_import
from .effects import EffectLog

_RESHARD, _DTYPE = "fsdp.reshard_after_forward", "fsdp.reduce_dtype"
# Each of FSDP's strategies that keeps the parameters, and its twin that does not.
_RESHARDING_TWIN = {"SHARD_GRAD_OP": "FULL_SHARD", "_HYBRID_SHARD_ZERO2": "HYBRID_SHARD"}


def keys(log: EffectLog) -> list[str]:
    return log.among(_RESHARD, _DTYPE)


def install(log: EffectLog) -> None:
    log.expect(keys(log), "the script ran no model under FSDP")
    for module, patch in ((Fsdp.module, _patch_fsdp), (Fsdp2.module, _patch_fsdp2)):
        after_import(module, functools.partial(_guarded, patch, log, module))


def _guarded(patch: Any, log: EffectLog, module: str) -> None:
    with log.guard(_RESHARD, _DTYPE):
        patch(log, sys.modules[module])


def _patch_fsdp(log: EffectLog, module: Any) -> None:
    construct = module.FullyShardedDataParallel.__init__
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        with log.guard(_RESHARD, _DTYPE):
            call = signature.bind(self, *args, **kwargs)
            if _RESHARD in log:
                strategy = call.arguments.get("sharding_strategy") or module.ShardingStrategy.FULL_SHARD
                twins = _RESHARDING_TWIN if log.get(_RESHARD) else {b: a for a, b in _RESHARDING_TWIN.items()}
                call.arguments["sharding_strategy"] = module.ShardingStrategy[twins.get(strategy.name, strategy.name)]
            if _DTYPE in log:
                call.arguments["mixed_precision"] = _reducing(
                    log, call.arguments.get("mixed_precision") or module.MixedPrecision()
                )
            args, kwargs = call.args[1:], call.kwargs
        construct(self, *args, **kwargs)
        log.applied(_DTYPE)
        if self.sharding_strategy is module.ShardingStrategy.NO_SHARD:
            log.missed(_RESHARD, "the model is not sharded")
        else:
            log.applied(_RESHARD)

    module.FullyShardedDataParallel.__init__ = __init__


def _patch_fsdp2(log: EffectLog, module: Any) -> None:
    """Private: the root calls this method once, when the script has set up its units and before they first run."""
    share_state = module.FSDPState._init_shared_state

    @functools.wraps(share_state)
    def _init_shared_state(root: Any) -> None:
        units = [unit for state in root._state_ctx.all_states for unit in units_of(state)]
        with log.guard(_RESHARD):
            if _RESHARD in log:
                _set_resharding(log, units, units_of(root))
        with log.guard(_DTYPE):
            if _DTYPE in log:
                for unit in units:
                    unit.mp_policy = _reducing(log, unit.mp_policy)
                log.applied(_DTYPE)
        share_state(root)

    module.FSDPState._init_shared_state = _init_shared_state


def _set_resharding(log: EffectLog, units: list[Any], outermost: list[Any]) -> None:
    """As by default, the outermost unit is not made to reshard: the backward pass needs it at once."""
    reshard = log.get(_RESHARD)
    chosen = [
        unit for unit in units if unit.mesh_info.shard_mesh_dim is not None and not (reshard and unit in outermost)
    ]
    for unit in chosen:
        unit.post_forward_mesh_info = unit.mesh_info if reshard else None
    if chosen:
        log.applied(_RESHARD)
    else:
        log.missed(_RESHARD, "no module inside the model is sharded on its own")


def _reducing(log: EffectLog, policy: Any) -> Any:
    return dataclasses.replace(policy, reduce_dtype=getattr(torch, log.get(_DTYPE)))
