"""Assertions about real ranks that hold on a busy machine too.

Load only adds time: a wait for a core, and with it waits for peers. So a test of real ranks asserts counts, CPU time
and lower bounds, and compares causes that load does not feed. Upper bounds on wall time belong in benchmarks/.
"""

import os

_UNFED_BY_LOAD = ("disk_io", "preprocess", "input_other")
_QUIET_SHARE = 0.1


def had_its_cores(entry):
    """Whether the ranks of this trial or config hardly waited for a core."""
    return (entry["budget_ms"]["cpu_contention"] or 0) < _QUIET_SHARE * entry["step_ms"]


def assert_blames(entry, cause, rank=None):
    """The fault is charged to `cause`. It is the verdict too, unless the ranks were short of cores as well."""
    budget = {name: spent or 0 for name, spent in entry["budget_ms"].items()}
    assert budget[cause] > max(budget[other] for other in _UNFED_BY_LOAD if other != cause), budget
    if had_its_cores(entry) or cause == "cpu_contention":
        assert (entry["verdict"]["cause"], entry["verdict"]["rank"]) == (cause, rank), budget


def assert_slept(batches, ms):
    """Each batch slept this long. The kernel may count the end of a sleep as a wait for a core."""
    assert len(batches) and (batches["fetch_blocked_ns"] + batches["fetch_runq_ns"] > ms * 1e6).all()
    assert batches["fetch_blocked_ns"].median() > batches["fetch_cpu_ns"].median()


def patience(seconds):
    """A time limit that a test must sit out or not reach, stretched by the number of processes that want each core."""
    return seconds * max(1, os.getloadavg()[0] / len(os.sched_getaffinity(0)))
