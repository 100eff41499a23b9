"""Run the GPU probes, each in a fresh process, and print their results as one JSON object."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from . import PROBES

TIMEOUT_S = 300


def run_probe(name: str, *args: str) -> dict[str, Any]:
    """A probe's result. One that fails or hangs gives `error`."""
    command = [sys.executable, str(Path(__file__).with_name(f"{name}.py")), *args]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return {"probe": name, "error": f"no result within {TIMEOUT_S} s"}
    try:
        return json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        reason = done.stderr.strip()[-500:] or "no output"
        return {"probe": name, "error": f"exit status {done.returncode}: {reason}"}


def run_all(device: int = 0, managed: bool = False) -> dict[str, dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {}
    for name in PROBES:
        if reason := results.get(PROBES[0], {}).get("skipped"):  # no driver: the others need not load torch to say so
            results[name] = {"probe": name, "skipped": reason}
        else:
            extra = ["--managed"] if managed and name == "copy_bandwidth" else []
            results[name] = run_probe(name, "--device", str(device), *extra)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m stallscope.workloads.hardware", description=__doc__)
    parser.add_argument("--device", type=int, default=0, help="which of the visible GPUs (default 0)")
    parser.add_argument("--managed", action="store_true", help="also time 16 MiB of managed memory")
    args = parser.parse_args()
    results = run_all(args.device, args.managed)
    print(json.dumps(results, indent=1))
    sys.exit(any("error" in result for result in results.values()))


if __name__ == "__main__":
    main()
