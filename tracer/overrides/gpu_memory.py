"""`cuda.memory_fraction`: the share of a GPU's memory that PyTorch's allocator may take."""

import torch

from ..recording import session as sessions
from .effects import EffectLog

KEY = "cuda.memory_fraction"


def keys(log: EffectLog) -> list[str]:
    return log.among(KEY)


def install(log: EffectLog) -> None:
    """Setting it any earlier than the first step would create a context, on a GPU that the script has yet to choose."""
    log.expect([KEY], "CUDA was not used")
    fraction, session = log.get(KEY), sessions.current
    limited: set[int] = set()

    def limit() -> None:
        with log.guard(KEY):
            devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
            for device in filter(torch.cuda.memory_reserved, devices):
                if device not in limited:
                    limited.add(device)
                    torch.cuda.set_per_process_memory_fraction(fraction, device)
                    torch.cuda.empty_cache()  # what set-up left in the cache would stay usable beyond the limit

    def check() -> None:
        for device in limited:
            if abs((now := torch.cuda.get_per_process_memory_fraction(device)) - fraction) > 1e-3:
                return log.missed(KEY, "the script set its own fraction", round(now, 3))
            if torch.cuda.memory_reserved(device) > fraction * torch.cuda.get_device_properties(device).total_memory:
                return log.missed(KEY, "the job had taken more than that before its first step")
            log.applied(KEY)

    assert session
    for steps in (0, 1):  # the first batch may come before the first tensor on a GPU
        session.after_steps(steps, limit)
    log.at_finish(KEY, check)
