"""The environment that makes a command's Python processes traced, and a process that has yet to prove to be a rank."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import stallscope
from stallscope.schema.commands import COMMAND_VARIABLE, PACKAGE_VARIABLE

from ...recording.session import Session

_HOOK = os.path.join(os.path.dirname(__file__), "hook")
NO_RANK = (
    "no process of the command joined a process group or finished a training step, so nothing was traced. "
    "It must keep PYTHONPATH and the STALLSCOPE_ variables, and run Python without -I, -E or -S."
)


def with_hook(env: Mapping[str, str], **how: Any) -> dict[str, str]:
    """`how` is for `process.arrival`: the `options` of `trace`, or the file with a `trial`'s spec."""
    return {
        **env,
        "PYTHONPATH": os.pathsep.join(filter(None, (_HOOK, env.get("PYTHONPATH")))),
        PACKAGE_VARIABLE: os.path.dirname(os.path.abspath(stallscope.__file__)),
        COMMAND_VARIABLE: json.dumps({"python": sys.executable, **how}),
    }


def await_proof(session: Session) -> None:
    """It may be a launcher or a helper. It stores nothing until it joins a process group or finishes a step."""
    proven = False

    def prove(*_: int) -> None:
        nonlocal proven
        if not proven:
            proven = True
            os.environ.pop(COMMAND_VARIABLE, None)
            session.recorder.may_write = lambda: True
            session.recorder.save_record()

    session.recorder.may_write = lambda: False
    session.after_joining.append(prove)
    session.before_step_is_stored.append(prove)
