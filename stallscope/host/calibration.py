"""Keeps what `doctor` measured in the user's cache, so that a trial gets it for the price of reading one file."""

import hashlib
import json
import os
from importlib import metadata
from pathlib import Path

from stallscope.schema.calibration import CalibrationRecord
from stallscope.schema.facts import Machine


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def calibration_file(machine: Machine) -> Path:
    """Like nodes share a file. Another CPU, kernel or torch needs a new measurement."""
    torch = next((each.version for each in metadata.distributions(name="torch")), None)
    kind = repr((machine["cpu_model"], machine["logical_cores"], machine["kernel"], torch))
    return cache_home() / "stallscope" / "calibration" / f"{hashlib.sha256(kind.encode()).hexdigest()[:16]}.json"


def stored_calibration(machine: Machine) -> CalibrationRecord | None:
    """None where this kind of machine was never measured, or its file is damaged."""
    try:
        found = json.loads(calibration_file(machine).read_bytes())
        costs = {name: float(value) for name, value in found["costs"].items()}
        return CalibrationRecord(source=str(found["source"]), measured_at=str(found["measured_at"]), costs=costs)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
