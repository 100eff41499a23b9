"""Times the rendezvous and DDP's first synchronisation, and keeps gloo's teardown from hanging the rank."""

import ctypes
import functools
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .guard import RAISED, Guard

_TEARDOWN_PAUSE_S = 0.2


def install_process_group_probe(guard: Guard) -> None:
    if not dist.is_available():
        return
    session = guard.session

    def starting(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
        return time.perf_counter_ns(), session.timed_startup_ns()

    def charging(part: str) -> Callable[[tuple[int, int], Any], None]:
        def charge(token: tuple[int, int], result: Any) -> None:
            now, timed = starting((), {})
            if not session.begun:  # less what other probes timed inside the call
                session.add_startup(part, max(0, now - token[0] - (timed - token[1])))

        return charge

    def joining(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
        for action in session.before_joining:
            action(args[1] if len(args) > 1 else kwargs.get("init_method"))
        return starting(args, kwargs)

    def joined(token: tuple[int, int], result: Any) -> None:
        charging("rendezvous")(token, result)
        if result is not RAISED:
            # Never released, even at finalisation: a gloo group's destructor joins threads that may wait for the GIL.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(dist.group.WORLD))
            backend = str(dist.get_backend())
            if backend == "undefined":  # the script left the choice to torch, which has one for each type of device
                backend = dist.get_backend_config().rpartition(":")[2]
            session.record["backend"] = backend
            session.record["world_size"] = dist.get_world_size()
            session.store = dist.distributed_c10d._get_default_store()  # private: the only way to the group's store
            for action in session.after_joining:
                action(dist.get_rank(), dist.get_world_size())
            session.recorder.save_record()

    destroy = dist.destroy_process_group

    @functools.wraps(destroy)
    def destroy_gently(*args: Any, **kwargs: Any) -> None:
        if session.active and session.stopping:
            return
        if session.active:
            session.save()
            time.sleep(_TEARDOWN_PAUSE_S)
        destroy(*args, **kwargs)

    guard.patch(dist, "init_process_group", joining, joined)
    guard.patch(DistributedDataParallel, "__init__", starting, charging("model_sync"))
    dist.destroy_process_group = destroy_gently
    for name in ("init_process_group", "destroy_process_group"):
        setattr(dist.distributed_c10d, name, getattr(dist, name))
    dist.device_mesh.init_process_group = dist.init_process_group  # it has imported the function by name
