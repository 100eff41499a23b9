"""The entry point of `stallscope` and `python -m stallscope`."""

import io
import sys

from stallscope import verbose
from stallscope.errors import StallscopeError


class _NoPandas:
    """pyarrow imports pandas wherever it can, which takes longer than the work of the commands that need none."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("this command runs without pandas", name=name)


def main() -> None:
    try:
        if sys.argv[1:2] == ["trace"]:  # this process becomes a rank, so it must not load the CLI's libraries
            from stallscope.tracer.process.command import trace

            sys.exit(trace(sys.argv[2:]))

        if sys.argv[1:2] in (["import"], ["report"], ["compare"]):
            sys.meta_path.insert(0, _NoPandas())

        from stallscope.cli.app import app

        if isinstance(sys.stdout, io.TextIOWrapper):  # a path's letters must not end a report in an ASCII locale
            sys.stdout.reconfigure(errors="backslashreplace")
        app(prog_name="stallscope")
    except StallscopeError as error:
        verbose.show_traceback(error)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
