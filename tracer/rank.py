"""Turns this process into a traced rank. `python -m stallscope.tracer.rank SPEC.json` does so in a new interpreter."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from stallscope.schema.records import RankSpec

from . import ending, identity, imports, overrides, script
from . import session as sessions
from .overrides.process import prepare
from .session import Session


def run_rank(spec: RankSpec) -> NoReturn:
    run_traced(spec, lambda: script.run_as_main(spec))


def run_traced(spec: RankSpec, program: Callable[[], None]) -> NoReturn:
    session = _start(spec)
    error: BaseException | None = None
    try:
        program()
    except BaseException as raised:
        error = raised
    failed_at = time.time_ns()
    code = 0 if error is None else script.report_end(error)
    if os.getpid() == session.record["pid"]:  # not in a child that the script forked
        _finish(session, error, code, failed_at)
    ending.leave(code)


def _start(spec: RankSpec) -> Session:
    record = identity.new_record(os.getpid())
    prepare(spec.settings, record["effective"])
    session = sessions.current = Session(spec, record)
    session.add_startup("import", spec.preloaded_import_ns)
    session.recorder.save_record()

    def attach() -> None:
        from . import probes

        overrides.install(spec.settings, record["effective"])
        session.before_record_is_saved.append(overrides.finish)
        probes.install(session)

    imports.after_import("torch", attach)
    imports.time_imports(session)
    return session


def _finish(session: Session, error: BaseException | None, code: int, failed_at: int) -> None:
    record = session.record
    if error is not None and code:
        record["state"] = "failed"
        message = f"the script exited with code {code}" if isinstance(error, SystemExit) else str(error)[:2000]
        tail = script.traceback_text(error)
        record["error"] = {"type": type(error).__name__, "message": message, "time_ns": failed_at, "log_tail": tail}
    elif not session.stopping:
        record["state"] = "finished"
    session.close()
    cut_short = bool(code) or session.stopping
    if cut_short:
        ending.arm_deadline()
    if not code and session.store is not None:
        ending.wait_for_peers(session.store, record["world_size"])
    ending.run_exit_handlers(join_threads=error is None or not cut_short)


if __name__ == "__main__":
    run_rank(RankSpec(**json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))))
