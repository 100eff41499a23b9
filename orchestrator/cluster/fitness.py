"""Whether the head's Python can run a job. Its text is sent as a command, so it must run under any Python 3."""

import importlib.util
import sys

NEEDED = ("ray", "pyarrow", "numpy", "msgspec", "psutil", "pathspec", "tomlkit", "ruamel")


def complaint() -> str:
    place = "the head's `python` is " + sys.executable
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        return place + ", version " + sys.version.split()[0] + ". stallscope needs 3.11 or later on every node."
    missing = [name for name in NEEDED if importlib.util.find_spec(name) is None]
    return place + ", which lacks " + ", ".join(missing) + ". Install stallscope on every node." if missing else ""


if __name__ == "__main__" and complaint():
    sys.stderr.write("error: " + complaint() + "\n")
    sys.exit(2)
