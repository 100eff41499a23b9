"""DistributedDataParallel: describes its models, and times the wait for their gradient traffic.

DDP reduces gradients in C++, and waits for them in an autograd callback. A hook on the root tensor queues a callback
ahead of DDP's, and that one queues another behind it: between the two lies the exposed time. The model's one comm hook
stays free for the script.
"""

from dataclasses import dataclass
from time import thread_time_ns
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from stallscope.schema.facts import Model

from ...recording.imports import after_import
from ...recording.timeline import COMM
from ..guard import RAISED, Guard, call_site
from ..tensors import size_bytes
from ..waits import Wait
from .readiness import ReadinessProbe
from .style import Probes, Style


@dataclass(eq=False)
class Replica:
    """A model under DDP. `facts` is its entry in the rank's record."""

    facts: Model
    group: str
    unsent: bool = False  # its latest forward pass asked for gradients to be reduced, and that is still to come


class Ddp(Style):
    name = "DDP"
    module = "torch.nn.parallel"
    essential = True

    def __init__(self, guard: Guard, probes: Probes) -> None:
        super().__init__(guard, probes)
        self._forward, self._backward = probes.forward, probes.backward
        self._replicas: WeakKeyDictionary[DistributedDataParallel, Replica] = WeakKeyDictionary()
        self._syncing: list[Replica] = []  # those whose latest forward pass asked for gradients to be reduced
        self._wait: Wait | None = None
        self._cpu_before_wait_ns = 0
        self._readiness = ReadinessProbe(guard, self._replicas)
        self._before_wait = guard.protect(self._begin_wait)
        self._after_wait = guard.protect(self._end_wait)

    def install(self, module: Any) -> None:
        self._queue = Variable._execution_engine.queue_callback  # private, and what DDP's own Python code uses
        self.guard.patch(DistributedDataParallel, "__init__", self._wrapping, self._wrapped)
        self.guard.patch(DistributedDataParallel, "forward", self._entering, self._forward.left)
        self._readiness.install()
        after_import("torch.distributed.pipelining.stage", self.guard.protect(self._follow_pipeline))

    def _wrapping(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[0], call_site()

    def _wrapped(self, token: Any, result: Any) -> None:
        model, site = token
        if result is RAISED:
            return
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        facts: Model = {
            "model": type(model.module).__name__,
            "site": site,
            "group_size": model.process_group.size(),
            "gradient_bytes": size_bytes(trained),
            "buffer_bytes": size_bytes(list(model.buffers())) if model.broadcast_buffers else 0,
            "bucket_cap_bytes": model.bucket_bytes_cap,
            "find_unused_parameters": bool(model.find_unused_parameters),
            "sync_batch_norms": sum(isinstance(each, torch.nn.SyncBatchNorm) for each in model.modules()),
        }
        self.session.record["models"].append(facts)
        self.declare("ddp")
        self.waits.groups.assign(model.process_group, "replicate")
        self._replicas[model] = Replica(facts, model.process_group.group_name)
        self._syncing = [replica for replica in self._replicas.values() if replica in self._syncing]  # drop the dead
        self._forward.time_wrapped(model)  # validation often calls the bare model
        self._backward.reducer = self

    def _entering(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            self._expect_gradients(args[0], args[0].require_backward_grad_sync)
        return self._forward.entering(args, kwargs)

    def _expect_gradients(self, model: Any, expected: bool) -> None:
        if (replica := self._replicas.get(model)) is not None:
            replica.unsent = expected and replica.facts["group_size"] > 1
            if replica.unsent != (replica in self._syncing):
                (self._syncing.append if replica.unsent else self._syncing.remove)(replica)

    def _follow_pipeline(self) -> None:
        """A stage runs every forward pass under `no_sync`, and arms the reducer itself. Its class is private."""
        from torch.distributed.pipelining.stage import _PipelineStageBase

        def arming(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if not (args[3] if len(args) > 3 else kwargs.get("last_backward")):
                return None
            self._expect_gradients(args[0].submod, True)
            return args[0]

        def reduced(stage: Any, result: Any) -> None:
            self._expect_gradients(stage.submod, False)

        self.guard.patch(_PipelineStageBase, "backward_maybe_with_nosync", arming, reduced)

    def backward_begins(self, roots: Any) -> RemovableHandle | None:
        if not self._syncing:
            return None
        root = roots if isinstance(roots, torch.Tensor) else next(iter(roots), None)
        if isinstance(root, torch.Tensor) and root.grad_fn is not None:
            return root.grad_fn.register_prehook(self._queue_ahead_of_ddp)
        return None

    def _queue_ahead_of_ddp(self, gradients: Any) -> None:
        self._queue(self._before_wait)

    def _begin_wait(self) -> None:
        self._queue(self._after_wait)
        self._wait = self.waits.begin(self._wait or Wait())
        if self.timeline.device is not None:
            self._cpu_before_wait_ns = thread_time_ns()

    def _end_wait(self) -> None:
        if self._wait is not None:
            device = self.timeline.device
            cpu_ns = 0 if device is None else max(0, thread_time_ns() - self._cpu_before_wait_ns)
            self.waits.pause(self._wait, blocking=False, copying_is_compute=True)
            if device is not None:
                device.note_ddp_work(cpu_ns)

    def backward_ends(self, began_ns: int) -> None:
        if (wait := self._wait) is None:
            return
        if self.timeline.phase == COMM:  # the wait raised
            self._end_wait()
        self._wait, payload = None, 0
        self._readiness.end_pass(began_ns, wait.start_ns)
        for replica in self._syncing:
            payload += replica.facts.get("sent_bytes", replica.facts["gradient_bytes"]) if replica.unsent else 0
            replica.unsent = False
        first = self._syncing[0]
        wait.collectives = (self.waits.groups.numbered(first.group, "gradients", first.facts["group_size"], payload),)
        self.waits.record(wait)
