"""Where a command's Python process goes on: `arrive` in stallscope's interpreter, and then `rank` in its own.

So only the standard library has to be in the user's environment. The process keeps its id, which its launcher knows.
"""

import json
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from stallscope.schema.commands import COMMAND_VARIABLE
from stallscope.schema.records import RankSpec
from stallscope.schema.spool import trace_path

from .. import place
from .rank import run_rank
from .spawned import lineage


def arrive(interpreter: list[str], module: bool, script: str, args: list[str]) -> NoReturn:
    how = json.loads(os.environ[COMMAND_VARIABLE])
    tentative = "LOCAL_RANK" not in os.environ  # which only a launcher of ranks sets
    preparations: list[Callable[[], None]] = []

    def become_rank(spec: RankSpec) -> NoReturn:
        spec = replace(spec, script=script, module=module, args=args, tentative=tentative)
        handover = os.memfd_create("rank", flags=0)  # in memory: the arguments may hold secrets
        os.write(handover, pickle.dumps((spec, preparations)))
        os.lseek(handover, 0, os.SEEK_SET)
        os.execv(interpreter[0], [*interpreter, "-m", f"{__package__}.arrival", "rank", str(handover)])

    if "options" in how:
        from .command import trace_within_command

        sys.exit(trace_within_command(how["options"], become_rank, tentative))
    spec, preparations = pickle.loads(Path(how["trial"]).read_bytes())
    if trace_path(Path(spec.spool), place.current().rank).exists():  # a trial is the command's first training
        del os.environ[COMMAND_VARIABLE]
        os.execv(interpreter[0], [*interpreter, *["-m"] * module, script, *args])
    become_rank(spec)


def rank(handover: int) -> NoReturn:
    with open(handover, "rb") as file:
        spec, preparations = pickle.load(file)
    for preparation in preparations:
        preparation()
    lineage.preparations += preparations
    if not spec.tentative:
        del os.environ[COMMAND_VARIABLE]
    run_rank(spec)


if __name__ == "__main__":
    if sys.argv[1] == "rank":
        rank(int(sys.argv[2]))
    arrive(**json.loads(sys.argv[2]), args=sys.argv[3:])
