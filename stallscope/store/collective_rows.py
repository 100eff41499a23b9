"""Turns a spool's collective rows into the `collectives` and `passes` tables."""

from typing import Any

import numpy as np

from stallscope.schema.spool import NO_PEER, PASS_IN_COLLECTIVE_ROW, TOTALS
from stallscope.schema.tables import PASS_KINDS

_NAMED_PHASES = {f"{name}_ns": name for name in ("forward", "backward", "optimizer", "data", "checkpoint")}
_PHASES = np.array([_NAMED_PHASES.get(total, "loop") for total in TOTALS], dtype=object)


def collective_tables(rows: dict[str, Any], notes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """`rows` has the columns of COLLECTIVE_ROW and `step`, with `start_ns` already in Unix time."""
    is_pass = rows["channel"] < 0
    passes = {name: rows[column][is_pass] for name, column in (PASS_IN_COLLECTIVE_ROW | {"step": "step"}).items()}
    passes["kind"] = np.array(PASS_KINDS, dtype=object)[~rows["channel"][is_pass]]

    collectives = {name: values[~is_pass] for name, values in rows.items()}
    channels = np.array(notes["channels"], dtype=object).reshape(-1, 3)[collectives.pop("channel")]
    collectives["group"], collectives["kind"], collectives["group_size"] = channels.T
    collectives["phase"] = _PHASES[collectives["phase"]]
    collectives["peer"] = np.ma.masked_equal(collectives["peer"], NO_PEER)
    collectives["wire_bytes"] = np.ma.masked_less(collectives["wire_bytes"], 0)
    collectives["launch_time_ns"] += notes["clock_offset_ns"]
    return {"collectives": collectives, "passes": passes}
