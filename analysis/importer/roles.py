"""What an event is, from its category and name, across versions of the profiler, CUDA and ROCm."""

import re
from enum import IntEnum, auto


class Role(IntEnum):
    # On the host.
    STEP = auto()
    LOADER = auto()
    OPTIMIZER = auto()
    BACKWARD = auto()
    ATEN = auto()
    OTHER_OP = auto()
    GC = auto()
    CHECKPOINT = auto()
    COMM_CALL = auto()  # handing a collective to its backend, or waiting for it
    COMM_RECORD = auto()  # record_param_comms, which names the group
    NCCL_CALL = auto()
    HOST_COLLECTIVE = auto()  # gloo or MPI, which run on the host
    # Calls of the CUDA runtime or driver.
    LAUNCH = auto()
    COPY_CALL = auto()
    SYNC = auto()
    ALLOCATION = auto()
    DRIVER_INIT = auto()
    CONTEXT = auto()
    MODULE_LOAD = auto()
    QUERY = auto()
    PROFILER = auto()
    # On the device.
    KERNEL = auto()
    MEMSET = auto()
    COLLECTIVE = auto()
    H2D_PINNED = auto()
    H2D_PAGEABLE = auto()
    H2D = auto()
    D2H = auto()
    D2D = auto()


H2D = (Role.H2D_PINNED, Role.H2D_PAGEABLE, Role.H2D)
COPIES = (*H2D, Role.D2H, Role.D2D)
COMPUTE = (Role.KERNEL, Role.MEMSET, Role.D2D)
DEVICE = (Role.KERNEL, Role.MEMSET, Role.COLLECTIVE, *COPIES)
OPS = (Role.ATEN, Role.OTHER_OP, Role.BACKWARD)

_HOST = (
    (r"ProfilerStep#\d+$", Role.STEP),
    (r"enumerate\(Data(Loader|Pipe)\)", Role.LOADER),
    (r"Optimizer\.step#", Role.OPTIMIZER),
    (r"record_param_comms$", Role.COMM_RECORD),
    (r"(nccl|rccl):", Role.NCCL_CALL),
    (r"(gloo|mpi|ucc):", Role.HOST_COLLECTIVE),
    (r"_?c10d(_functional\w*)?::", Role.COMM_CALL),
    (r"aten::", Role.ATEN),
    (r"autograd::engine::evaluate_function|\w+Backward\d*$|torch::autograd::AccumulateGrad", Role.BACKWARD),
)
_RUNTIME = (
    (r"(cuda|cu|hip)Init$|\w+GetDeviceCount|cuDeviceGetCount", Role.DRIVER_INIT),
    (r"\w+(PrimaryCtxRetain|CtxCreate|InitDevice|StreamCreate)", Role.CONTEXT),
    (r"\w+(ModuleLoad|LibraryLoad|LinkComplete|LinkAdd)", Role.MODULE_LOAD),
    (r"\w+(Launch|Memset)", Role.LAUNCH),
    (r"\w+Memcpy", Role.COPY_CALL),
    (r"\w+Synchronize", Role.SYNC),
    (r"\w+(Malloc|Free)(FromPool)?Async", Role.QUERY),  # from the driver's pool, in the stream's order
    (r"\w+(Malloc|Free|HostAlloc|Host(Register|Unregister)|Mem(Alloc|Create|Release|Map|Unmap))", Role.ALLOCATION),
    (r"", Role.QUERY),
)
_DEEP_EP = r"(void )?(deep_ep|dpsk::ep)::[\w:]*(dispatch(?!_layout)|combine|notify|barrier)"
_KERNEL = (
    (r"(void )?(nccl|rccl|msccl)", Role.COLLECTIVE),
    (r"[^<]*(multimem_all_|(one|two)_shot_all_reduce|cross_device_reduce)", Role.COLLECTIVE),
    (_DEEP_EP, Role.COLLECTIVE),
    (r"(?i)triton_|[^<(]*(gemm|matmul|copy|pack|layout)", Role.KERNEL),  # named after the collective that they serve
    (r"(?i)[^<(]*(all_?reduce|all_?gather|reduce_?scatter|all_?(to|2)_?all|nvshmem|userbuffers)", Role.COLLECTIVE),
    (r"", Role.KERNEL),
)
_COPY = (
    (r".*Hto[DA].*Pinned", Role.H2D_PINNED),
    (r".*Hto[DA].*Pageable", Role.H2D_PAGEABLE),
    (r".*(Hto[DA]|HostToDevice)", Role.H2D),
    (r".*([DA]toH|DeviceToHost)", Role.D2H),
    (r"", Role.D2D),
)
_OVERHEAD = ((r".*(Function|Module) Loading|JIT", Role.MODULE_LOAD), (r"(?!Command Buffer Full)", Role.PROFILER))
_RULES = {
    "cpu_op": (*_HOST, (r"", Role.OTHER_OP)),
    "operator": (*_HOST, (r"[\w.]+::", Role.OTHER_OP)),  # until 2021, operators and annotations alike
    "user_annotation": _HOST,
    "cuda_runtime": _RUNTIME,
    "cuda_driver": _RUNTIME,
    "runtime": _RUNTIME,
    "kernel": _KERNEL,
    "gpu_memcpy": _COPY,
    "memcpy": _COPY,
    "gpu_memset": ((r"", Role.MEMSET),),
    "memset": ((r"", Role.MEMSET),),
    "overhead": _OVERHEAD,
}
# Categories that repeat, or say nothing about, where the time went.
_PASSED_OVER = frozenset((
    "trace", "python", "python_function", "gpu_user_annotation", "cpu_instant_event", "cuda_sync", "cuda_event",
    "cuda_profiler_range", "external_correlation",
))  # fmt: skip


def is_known(category: str) -> bool:
    return category.lower() in _RULES or category.lower() in _PASSED_OVER


def role_of(category: str, name: str) -> Role | None:
    return next((role for pattern, role in _RULES.get(category.lower(), ()) if re.match(pattern, name)), None)


def python_role(name: str) -> Role | None:
    """Traces with stacks hold millions of Python calls with names of their own, so these skip the patterns."""
    if name.endswith("): save") and "torch/serialization.py" in name:
        return Role.CHECKPOINT
    return Role.GC if name == "Python GC" else None


_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "barrier", "send_recv")


def collective_kind(name: str) -> str | None:
    """One spelling for `allreduce`, `nccl:_all_gather_base`, `ncclKernel_AllReduce_RING` and the like."""
    if re.match(_DEEP_EP, name):
        return "all_to_all"
    letters = re.sub("[^a-z]", "", name.lower().split("(nccl")[0])
    kinds = (*_KINDS, "reduce", "gather", "scatter", "send", "recv")
    return next((kind for kind in kinds if kind.replace("_", "") in letters), None)
