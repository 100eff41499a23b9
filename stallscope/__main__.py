"""The entry point of `stallscope` and `python -m stallscope`."""

import io
import sys

from stallscope.errors import StallscopeError


def main() -> None:
    try:
        if sys.argv[1:2] == ["trace"]:  # this process becomes a rank, so it must not load the CLI's libraries
            from stallscope.tracer.command import trace

            sys.exit(trace(sys.argv[2:]))

        if sys.argv[1:2] in (["import"], ["report"], ["compare"]):
            # They use no pandas, and pyarrow would spend longer importing it than they spend on their work.
            sys.modules.setdefault("pandas", None)  # type: ignore[arg-type]

        from stallscope.cli.app import app

        if isinstance(sys.stdout, io.TextIOWrapper):  # a path's letters must not end a report in an ASCII locale
            sys.stdout.reconfigure(errors="backslashreplace")
        app(prog_name="stallscope")
    except StallscopeError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
