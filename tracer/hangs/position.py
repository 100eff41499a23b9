"""Where a rank is in its training, read from the responder's thread. The training thread does nothing for it."""

import sys
import traceback
from contextlib import suppress
from time import perf_counter_ns
from types import FrameType
from typing import Any

from stallscope.schema.inquiry import Answer, RankAnswer
from stallscope.schema.spool import TOTALS

from ..recording.session import Session
from ..recording.timeline import BACKWARD, CHECKPOINT, COMM, DATA, FORWARD, OPTIMIZER, VALIDATION

# The garbage collector interrupts the other phases, and would make a loop that only polls look like progress.
_PROGRESS = (DATA, FORWARD, BACKWARD, OPTIMIZER, COMM, CHECKPOINT, VALIDATION)
# Private: nothing public gives the Flight Recorder's entries. Each backend has a recorder of its own.
_RECORDERS = ("_dump_nccl_trace_json", "_dump_xccl_trace_json", "_dump_fr_trace_json")


class Position:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._last_seen: object = None
        self._dumps: dict[str, tuple[bytes, bytes]] = {}  # by recorder: its groups' counts, and its whole dump

    def complete(self, answer: Answer, frames: list[FrameType]) -> list[bytes]:
        session, timeline = self._session, self._session.timeline
        totals = timeline.totals
        progress = [session.steps_done, *(totals[phase] for phase in _PROGRESS)]
        sources = [source for source in session.validation.sources if source.trains]
        number, pid = _awaited_worker(frames)
        seen = progress, answer["threads"][0]["frames"]
        still, self._last_seen = seen == self._last_seen, seen
        answer["rank"] = RankAnswer(
            progress=progress,
            idle_s=(perf_counter_ns() - timeline.since) / 1e9,
            steps=session.steps_done,
            batches=sum(source.taken for source in sources),
            exhausted=any(source.exhausted for source in sources),
            phase=TOTALS[timeline.phase].removesuffix("_ns"),
            ended=session.record["state"] != "running",
            validating=session.validation.under_way,
            waits_for_gpu=getattr(timeline.device, "in_call", False),
            awaited_worker=pid,
            awaited_worker_number=number,
            awaited_peer=session.awaited,
            groups=_groups() if still else {},
        )
        return self._recorded() if still and answer["rank"]["groups"] else []

    def _recorded(self) -> list[bytes]:
        """A whole dump holds the GIL for tens of milliseconds, so it is made again only when a count has changed."""
        torch = sys.modules["torch"]
        for name in _RECORDERS:
            if (dump := getattr(torch._C._distributed_c10d, name, None)) is None:
                continue
            if (counts := dump(False, False)) != self._dumps.get(name, (None,))[0]:
                if (device := self._session.timeline.device) is not None:  # a dump queries events, in this thread
                    torch.cuda.set_device(device.index)  # type: ignore[attr-defined]
                self._dumps[name] = counts, dump(True, False)
        return [whole for _, whole in self._dumps.values()]


def _groups() -> dict[str, list[int]]:
    """Private: nothing public lists the process groups."""
    world: Any = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    if world is None:
        return {}
    return {name: list(world.pg_group_ranks.get(group, ())) for group, name in list(world.pg_names.items())}


def _awaited_worker(frames: list[FrameType]) -> tuple[int, int] | tuple[None, None]:
    """The number and the process id of the worker whose batch is next. Private: only the iterator knows them."""
    for innermost in frames:
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code.co_name == "_next_data":
                with suppress(AttributeError, LookupError):
                    iterator = frame.f_locals["self"]
                    number = iterator._task_info[iterator._rcvd_idx][0]
                    return number, iterator._workers[number].pid
    return None, None
