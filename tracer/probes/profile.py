"""`--profile`: a few steps under torch.profiler, right after warm-up. They are extra, and are not measured."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from stallscope.schema.spool import profile_path

from .guard import Guard

PROFILED_STEPS = 3
_EXTRA_STEPS = 1 + PROFILED_STEPS + 1  # one for the profiler to start, and one for the ranks to settle after it


class Profile:
    def __init__(self, guard: Guard) -> None:
        self._guard, self._session = guard, guard.session
        self._profiler: Any = None
        self._script_profiles = False
        self._steps = 0

    def install(self) -> None:
        session = self._session
        self._guard.patch(torch.profiler.profile, "__init__", self._constructing, lambda token, result: None)
        session.after_steps(max(2, session.warmup), self._begin)
        session.before_record_is_saved.append(self._guard.protect(self._finish_with_script))

    def _constructing(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if kwargs.get("on_trace_ready") != self._export:  # a process can run only one profiler
            self._script_profiles = True
            self._stop()

    def _begin(self) -> None:
        if self._session.steps_done != self._session.spec.steps:
            self._session.unmeasured_step = self._step  # on every rank alike, whatever becomes of its profiler
            self._guard.protect(self._start)()

    def _start(self) -> None:
        if self._script_profiles:
            self._session.recorder.note("--profile did nothing: the script runs torch.profiler. Import its traces")
            return
        on_gpu = [ProfilerActivity.CUDA] if self._session.record["timeline"] == "device" else []
        self._profiler = torch.profiler.profile(
            activities=[ProfilerActivity.CPU, *on_gpu],
            schedule=torch.profiler.schedule(wait=0, warmup=1, active=PROFILED_STEPS, repeat=1),
            on_trace_ready=self._export,
        )
        with warnings.catch_warnings(action="ignore"):
            self._profiler.start()

    def _step(self) -> None:
        self._steps += 1
        self._guard.protect(self._advance)()
        if self._steps == _EXTRA_STEPS:
            self._session.unmeasured_step = None

    def _advance(self) -> None:
        if self._profiler is not None:
            self._profiler.step()
            if self._steps > PROFILED_STEPS:
                self._stop()

    def _export(self, profiler: Any) -> None:
        if self._steps > PROFILED_STEPS:  # else its last step was cut short
            path = profile_path(Path(self._session.spec.spool), self._session.record["rank"])
            draft = path.with_name(f"draft-{path.name}")
            profiler.export_chrome_trace(str(draft))
            draft.rename(path)

    def _stop(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            profiler.stop()

    def _finish_with_script(self) -> None:
        if not self._session.active:
            self._stop()
            if self._steps <= PROFILED_STEPS and not self._script_profiles:
                needed = max(2, self._session.warmup) + _EXTRA_STEPS
                self._session.recorder.note(f"--profile recorded nothing: it needs a job of more than {needed} steps")
