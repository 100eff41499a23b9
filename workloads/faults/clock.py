"""The job's own record of its steps, against which a tracer's figures are checked."""

import json
import time
from pathlib import Path
from typing import Any

import torch

from .work import timed_event

_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


class StepClock:
    """On a GPU, a step ends when the GPU has finished it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._ends: list[Any] = []
        self._run_queue_ms: list[float] = []
        self._has_statistics = _SCHEDULER_STATISTICS.exists()

    def end_step(self) -> None:
        self._ends.append(timed_event() if self._on_gpu else time.perf_counter())
        self._run_queue_ms.append(
            int(_SCHEDULER_STATISTICS.read_text().split()[1]) / 1e6 if self._has_statistics else 0
        )

    def save(self, path: Path) -> None:
        """For each step: when it ended, and how long this thread had waited for a core by then."""
        if self._on_gpu:
            torch.cuda.synchronize()
            ends_ms = [self._ends[0].elapsed_time(end) for end in self._ends]
        else:
            ends_ms = [(end - self._ends[0]) * 1e3 for end in self._ends]
        path.write_text(json.dumps({"ends_ms": ends_ms, "run_queue_ms": self._run_queue_ms}))
