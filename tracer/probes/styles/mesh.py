"""Device meshes, whose dimensions give the process groups the names that the script knows them by."""

from typing import Any

from ..guard import RAISED
from .style import Style


class Mesh(Style):
    name = "device mesh"
    module = "torch.distributed.device_mesh"

    def install(self, module: Any) -> None:
        self.guard.patch(module.DeviceMesh, "__init__", lambda args, kwargs: [args[0]], self._made)

    def _made(self, made: list[Any], result: Any) -> None:
        """Private: only a mesh that has made its groups has their names, and `get_group` raises on any other."""
        if result is not RAISED:
            groups = getattr(made[0], "_dim_group_names", ())
            for group, name in zip(groups, made[0].mesh_dim_names or (), strict=False):
                self.waits.groups.name(group, name)
