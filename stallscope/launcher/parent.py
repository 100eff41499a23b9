"""The fork server: imports torch once, then forks a supervisor for each trial.

It never touches CUDA and runs no tensor operation, because neither a context nor a thread pool survives a fork.
"""

import contextlib
import gc
import importlib
import os
import pkgutil
import signal
import sys
import time
import traceback
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from stallscope.host import reap

from .files.scratch import remove_scratch
from .messages import Preloaded


class _Listed(str):
    """A variable's name that came from going through the whole environment, as `os.environ.copy()` does."""


@contextlib.contextmanager
def _variables_read() -> Iterator[set[str]]:
    """The variables that are asked for by name."""
    names: set[str] = set()
    environ: Any = type(os.environ)
    read, listed = environ.__getitem__, environ.__iter__

    def reading(self: Any, name: Any) -> Any:
        if not isinstance(name, _Listed):
            names.add(os.fsdecode(name))
        return read(self, name)

    def listing(self: Any) -> Iterator[Any]:
        return map(_Listed, listed(self)) if self is os.environ else listed(self)

    environ.__getitem__, environ.__iter__ = reading, listing
    yield names
    environ.__getitem__, environ.__iter__ = read, listed


def _touched_cuda() -> bool:
    """Initialising the driver opens this device. NVML does not."""
    return any(os.path.realpath(f"/proc/self/fd/{fd}") == "/dev/nvidia-uvm" for fd in os.listdir("/proc/self/fd"))


def _import_the_tracer() -> None:
    importlib.import_module("stallscope.launcher.supervisor")
    for package in map(importlib.import_module, ("stallscope.tracer.probes", "stallscope.tracer.overrides")):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)


def _preload(modules: list[str]) -> Preloaded:
    check = "PYTORCH_NVML_BASED_CUDA_CHECK"  # should an import ask `is_available()`, the driver stays untouched
    own = check not in os.environ
    os.environ.setdefault(check, "1")
    with _variables_read() as variables:
        start = time.perf_counter_ns()
        for name in modules:
            importlib.import_module(name)
        import_ns = time.perf_counter_ns() - start
    if own:
        del os.environ[check]
    _import_the_tracer()
    gc.collect()
    for each in gc.get_objects():
        if type(each) is weakref.finalize:  # a rank that ends need not unregister torch's operators
            each.atexit = False
    gc.freeze()  # a rank that walks these objects copies the pages that they are on
    loaded = frozenset(name.partition(".")[0] for name in sys.modules)
    return Preloaded(import_ns, loaded, frozenset(variables), _touched_cuda())


def _run_trial(actor: Connection, born_with: dict[str, str]) -> None:
    from .supervisor import supervise

    trial = Connection(recv_handle(actor))
    if (supervisor := os.fork()) == 0:
        try:
            actor.close()
            supervise(trial, born_with)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.waitpid(supervisor, 0)
    reap.kill_descendants()  # only a supervisor that was killed leaves any
    trial.close()


def main(descriptor: str, scratch: str, *modules: str) -> None:
    born_with = dict(os.environ)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray blocks SIGINT in all that it starts
    signal.signal(signal.SIGINT, signal.default_int_handler)
    reap.adopt_orphans()
    actor = Connection(int(descriptor))
    greeting = _preload(list(modules))
    try:
        actor.send(greeting)
        while actor.recv():
            _run_trial(actor, born_with)
    except (EOFError, OSError):  # the actor is gone, and cannot clean up after itself
        remove_scratch(scratch)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
