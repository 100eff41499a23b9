from types import SimpleNamespace

from stallscope.schema.spool import COLLECTIVE_ROW
from stallscope.tracer.probes.groups import Collective
from stallscope.tracer.probes.waits import Wait, Waits
from stallscope.tracer.recording.timeline import COMM, GC, Timeline


def test_a_wait_for_two_collectives_goes_to_the_later_one_and_each_value_to_its_column():
    timeline, recorder = (
        SimpleNamespace(since=0, collectives=[]),
        SimpleNamespace(channel=lambda group, kind, size: size),
    )
    waits = Waits(SimpleNamespace(timeline=timeline, recorder=recorder, record={}, before_step_is_stored=[]))
    earlier = Collective("0", "all_gather", 4, 1, 10, 20, 30, True)
    later = Collective("0:0>1", "send", 2, 7, 11, 21, 31, True, peer=5)
    times = {"start_ns": 100, "lead_ns": 90, "exposed_ns": 80, "runq_ns": 70, "cpu_ns": 60, "model_ns": 50}
    for _ in range(2):  # the second wait is for nothing new
        waits.record(Wait([earlier, later], resumed=3, **times))
    timed, covered = (dict(zip(COLLECTIVE_ROW, row, strict=True)) for row in timeline.collectives)
    sizes = {"payload_bytes": 11, "wire_bytes": 21}
    assert timed == {"channel": 2, "phase": 3, "seq": 7, "peer": 5, "launch_time_ns": 31, **sizes, **times}
    assert [covered[name] for name in ("seq", *times)] == [1, 100, 0, 0, 0, 0, 50]


def test_a_garbage_collection_as_a_wait_begins_loses_none_of_it():
    class Interrupted(Timeline):
        def switch(self, phase):
            ended = super().switch(phase)
            if phase == COMM:
                super().switch(super().switch(GC))
            return ended

    waits = Waits(SimpleNamespace(timeline=(timeline := Interrupted()), record={}, before_step_is_stored=[]))
    waits.pause(wait := waits.begin(Wait()))
    assert wait.exposed_ns == timeline.totals[COMM] > 0
