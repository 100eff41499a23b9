"""Tensor parallelism: parameters that are split over a dimension of a mesh which no other style uses."""

import re
from typing import Any
from weakref import WeakSet

import torch

from ..guard import Guard
from .style import Probes, Style

# Data and expert parallelism split parameters too, but each rank has its own samples. Only the mesh's names tell.
_OWN_SAMPLES = re.compile(r"(e?fsdp|dp|ep|data|experts?)(_(?!tp|tensor)\w+)?", re.IGNORECASE)


class TensorParallel(Style):
    name = "tensor parallelism"
    module = "torch.optim"

    def __init__(self, guard: Guard, probes: Probes) -> None:
        super().__init__(guard, probes)
        self._optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()

    def install(self, module: Any) -> None:
        self.guard.patch(module.Optimizer, "__init__", lambda args, kwargs: args[0], self._made)

    def _made(self, optimizer: torch.optim.Optimizer, result: Any) -> None:
        self._optimizers.add(optimizer)

    def describe(self) -> None:
        groups = (group for optimizer in self._optimizers for group in getattr(optimizer, "param_groups", ()))
        parameters = (each for group in groups for each in group["params"] if hasattr(each, "device_mesh"))
        for mesh, placements in {(each.device_mesh, each.placements) for each in parameters}:
            for dimension, placement in enumerate(placements):
                if mesh.mesh_dim_names and _OWN_SAMPLES.fullmatch(mesh.mesh_dim_names[dimension]):
                    continue
                group = mesh.get_group(dimension)
                if not placement.is_replicate() and group.size() > 1 and self.waits.groups.role(group) is None:
                    self.declare("tensor")
                    self.waits.groups.assign(group, "tensor")
