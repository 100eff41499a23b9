"""Takes the tracer along into the processes that could turn out to be ranks."""

import functools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from multiprocessing import process as processes
from multiprocessing import spawn
from typing import Any

from stallscope.schema.commands import COMMAND_VARIABLE
from stallscope.schema.records import RankSpec

from . import child
from .lineage import Lineage

_NEVER_RANKS = ("torch.utils.data.", "torchdata.", "multiprocessing.", "concurrent.")  # workers, pools and managers

# Around the start of a child. Gives what to hand down, or None once this process is past starting ranks.
HandDown = Callable[[], AbstractContextManager[Lineage | None]]


class _Arrival:
    """A new interpreter unpickles this before it imports the script, which may take torch's functions by name."""

    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage

    def __reduce__(self) -> tuple[Any, ...]:
        return child.arrive, (self._lineage,)


def follow_multiprocessing(hand_down: HandDown) -> None:
    start_process, preparation_data = processes.BaseProcess.start, spawn.get_preparation_data
    arrivals: dict[str, _Arrival] = {}

    @functools.wraps(start_process)
    def start(process: Any) -> None:
        target = getattr(getattr(process, "_target", None), "__module__", None) or ""  # private, with no public twin
        if target.startswith(_NEVER_RANKS) or "run" in vars(process):
            return start_process(process)
        with hand_down() as lineage:
            if lineage is None:
                return start_process(process)
            name, process.run = process.name, functools.partial(child.run_process, process, lineage)
            arrivals[name] = _Arrival(lineage)
            try:
                start_process(process)
            finally:
                del process.run
                arrivals.pop(name, None)

    @functools.wraps(preparation_data)
    def get_preparation_data(name: str) -> dict[str, Any]:
        return preparation_data(name) | ({"stallscope": arrivals[name]} if name in arrivals else {})

    processes.BaseProcess.start = start  # type: ignore[method-assign, assignment]
    spawn.get_preparation_data = get_preparation_data


def follow_subprocess(hand_down: HandDown, spec: RankSpec) -> None:
    construct = subprocess.Popen.__init__
    own_script = spec.script if spec.module else os.path.realpath(spec.script)

    @functools.wraps(construct)
    def __init__(popen: Any, args: Any, *more: Any, **options: Any) -> None:
        if (
            options.get("shell")
            or _is_elastic_rank_of_a_command(options.get("env"))
            or not (call := _python_call(args))
        ):
            return construct(popen, args, *more, **options)
        interpreter, module, script, script_args = call
        again = own_script == (script if module else os.path.realpath(script))
        with hand_down() as lineage:
            if lineage and (again or _names_a_rank(options.get("env"))):
                own = replace(spec, script=script, typed_as=None, module=module, args=script_args)
                lineage = replace(lineage, spec=own)
                with suppress(OSError):  # on a full disk the child runs untraced
                    with tempfile.NamedTemporaryFile(dir=spec.spool, prefix="handover-", delete=False) as file:
                        pickle.dump(lineage, file)
                    args = [*interpreter, "-m", __package__, file.name]
            construct(popen, args, *more, **options)

    subprocess.Popen.__init__ = __init__  # type: ignore[method-assign, assignment]


def _python_call(command: Any) -> tuple[list[str], bool, str, list[str]] | None:
    """For a command that runs a script in this Python: the interpreter, whether it has -m, the script, the rest."""
    if not isinstance(command, list | tuple) or not all(isinstance(word, str | os.PathLike) for word in command):
        return None
    words = [os.fsdecode(word) for word in command]
    folder, name = os.path.split(shutil.which(words[0]) or "") if words else ("", "")
    if folder != os.path.dirname(sys.executable) or not name.startswith("python"):
        return None
    at = next((at for at in range(1, len(words)) if words[at] not in ("-u", "-B", "-O", "-OO")), len(words))
    match words[at:]:
        case ["-m", module, *args]:
            return words[:at], True, module, args
        case [script, *args] if not script.startswith("-"):
            return words[:at], False, script, args
    return None


def _is_elastic_rank_of_a_command(env: Any) -> bool:
    """An entry point may run torchrun's agent in its own process. Its ranks restart, and are traced each on its own."""
    return bool(env) and COMMAND_VARIABLE in env and "TORCHELASTIC_RUN_ID" in env


def _names_a_rank(env: Any) -> bool:
    return bool(env) and any(name in env and env[name] != os.environ.get(name) for name in ("RANK", "LOCAL_RANK"))
