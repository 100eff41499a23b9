"""Work that takes a given time on this machine."""

import functools
import time
from collections.abc import Callable

import torch

_TRIES = 3


def keep_core_busy(ms: float) -> None:
    end = time.thread_time() + ms / 1e3
    while time.thread_time() < end:
        pass


def block(ms: float) -> None:
    if ms:
        time.sleep(ms / 1e3)


def keep_gpu_busy(ms: float) -> None:
    """Launch a kernel that runs for this long."""
    if ms:
        torch.cuda._sleep(round(ms * gpu_cycles_per_ms()))  # private: no public kernel has a known length


@functools.cache
def gpu_cycles_per_ms() -> float:
    cycles = 10**7
    return cycles / gpu_ms(lambda: torch.cuda._sleep(cycles))


def timed_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def gpu_ms(action: Callable[[], object]) -> float:
    """The least time that the GPU takes for what `action` launches."""

    def once() -> float:
        torch.cuda._sleep(10**7)  # so that the GPU does not wait for the launch
        start = timed_event()
        action()
        end = timed_event()
        end.synchronize()
        return start.elapsed_time(end)

    return min(once() for _ in range(_TRIES))


def host_ms(action: Callable[[], object]) -> float:
    """The least time that the call takes, with the GPU idle."""

    def once() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        action()
        return (time.perf_counter() - start) * 1e3

    return min(once() for _ in range(_TRIES))
