"""`--verbose`: debug messages and tracebacks on standard error.

A module logs with `logging.getLogger(__name__).debug(...)`. It never logs a script's arguments or environment, which
may hold secrets.
"""

import logging
import os
import sys
import traceback

_log = logging.getLogger("stallscope")
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("%(asctime)s.%(msecs)03d %(name)s: %(message)s", "%H:%M:%S"))


def enable() -> None:
    """Show stallscope's debug messages. The root logger is left alone, because in a rank it is the script's."""
    _log.addHandler(_handler)
    _log.setLevel(logging.DEBUG)
    _log.propagate = False


def enabled() -> bool:
    return _handler in _log.handlers


def show_error(error: Exception) -> None:
    """Print an error without secrets. `--verbose` adds its traceback, with the causes that `from None` hides."""
    from stallscope.redact import Redactor, find_secrets, printable

    text = f"error: {error}"
    if enabled():
        cause: BaseException | None = error
        while cause is not None:
            cause.__suppress_context__ = False
            cause = cause.__context__
        text = "".join(traceback.format_exception(error)) + text
    print(printable(Redactor(find_secrets(os.environ, sys.argv)).text(text), keep="\n\t"), file=sys.stderr)
