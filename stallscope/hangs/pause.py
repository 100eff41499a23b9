"""One rank, from its last step, batch, pass or collective until its next."""

from contextlib import suppress

import msgspec

from stallscope.schema.hangs import Activity, Collectives, Group, Operation, State, Worker
from stallscope.schema.inquiry import RankAnswer

from . import flight, inquiry, kernel
from .inquiry import Inquiry, Reply, Stack
from .stacks import FLUSHING, WAITING_FOR_A_LOCK, activity_in, saves_in_background, waits_for_peers

START_UP_STEPS = 2  # the first builds much lazily, and DDP rebuilds its buckets in the second
_SHORTEST_S = 0.5  # a rank that validates is always in a new pause, which is not worth a closer look
_MISSES = 3  # questions in a row without an answer, after which Python does not run in a process
_READ_FROM_OUTSIDE_EVERY_S = 10
# Above what the tracer's own threads and an idle backend use.
_BUSY_RUNNABLE, _BUSY_CPU, _BUSY_BYTES_PER_S = 0.5, 0.3, 64_000
_BY_KERNEL: dict[str, State] = {"T": "stopped", "t": "stopped", "Z": "exited", "X": "exited"}


class Process:
    """A rank or a worker, as it was last seen."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.reply: Reply | None = None
        self.stacks: list[Stack] = []
        self.misses = 0
        self.note: str | None = None
        self._read_at: float | None = None

    @property
    def frozen(self) -> bool:
        return self.misses >= _MISSES

    @property
    def frozen_state(self) -> State:
        return _BY_KERNEL.get(kernel.state(self.pid), "holds_gil")

    def update(self, reply: Reply | None, now: float) -> None:
        self.misses += 1
        if reply:
            before = self.stacks[:1]
            self.reply, self.stacks, self.note, self._read_at = reply, inquiry.stacks_in(reply.answer), None, None
            if not (self.stacks[0].holds_gil and self.stacks[:1] == before):  # else it is still in the same call
                self.misses = 0
        elif self.frozen and (self._read_at is None or now - self._read_at >= _READ_FROM_OUTSIDE_EVERY_S):
            self._read_at = now
            try:
                self.stacks, self.note = inquiry.stacks_from_outside(self.pid), None
            except inquiry.Unreadable as error:
                self.stacks, self.note = [], f"Its stack could not be read ({error})."


class Pause:
    def __init__(self, questions: Inquiry, pid: int, began: float) -> None:
        self.began = self.worked_at = began
        self.longest_blocked_s = 0.0
        self.rank = Process(pid)
        self.workers: dict[int, Process] = {}
        self.collectives = Collectives()
        self.state: State = "advancing"
        self.looks = 0
        self._questions = questions
        self._dumps: list[bytes] = []
        self._usage: dict[int, kernel.Usage] = {}
        self._looked_at = began
        self._seen: set[int] = set()
        self._saving = False  # at any look: what follows a save, such as its renaming, is part of it

    @property
    def facts(self) -> RankAnswer | None:
        return self.rank.reply.answer.get("rank") if self.rank.reply else None

    @property
    def awaited_worker(self) -> int | None:
        return self.facts["awaited_worker"] if self.facts and not self.rank.frozen else None

    def activity(self, steps: int) -> Activity:
        facts = self.facts
        if facts and facts["ended"]:
            return "exit"
        if shown := activity_in(self.rank.stacks[0].frames if self.rank.stacks else []):
            return shown
        if self._saving or (facts and facts["phase"] == "checkpoint"):
            return "checkpoint"
        if max(steps, facts["steps"] if facts else 0) < START_UP_STEPS:
            return "start-up"
        return "validation" if facts and facts["validating"] else "training"

    def look(self, reply: Reply | None, now: float, *, at_workers: bool) -> None:
        self.rank.update(reply, now)
        if now - self.began < _SHORTEST_S:
            return
        self.looks += 1
        family = kernel.family(self.rank.pid)
        asked = [pid for pid in family[1:] if at_workers or pid == self.awaited_worker]
        asked = [pid for pid in asked if self._questions.can_ask(pid)]
        replies = self._questions.ask(asked)
        self.workers = {pid: self.workers.get(pid) or Process(pid) for pid in asked}
        for pid, worker in self.workers.items():
            worker.update(replies.get(pid), now)
        if reply:
            self._read_collectives(reply)
        subject = self.workers.get(self.awaited_worker or 0, self.rank)
        waiting = self._is_waiting()
        self._saving = self._saving or self._is_saving()
        if working := self._works(
            subject, family if subject is self.rank else kernel.family(subject.pid), waiting, now
        ):
            self.worked_at = now
        self.longest_blocked_s, self._looked_at = max(self.longest_blocked_s, now - self.worked_at), now
        if self.rank.frozen and not waiting:
            self.state = self.rank.frozen_state
        else:
            self.state = "waiting" if waiting else "working" if working else "blocked"

    def described_workers(self) -> list[Worker]:
        return [
            Worker(
                number=each.reply.answer.get("worker") if each.reply else self._number_of(pid),
                pid=pid,
                state=each.frozen_state if each.frozen else "working" if self.state == "working" else "blocked",
                threads=[stack.described(pid, running=not each.frozen) for stack in each.stacks],
            )
            for pid, each in self.workers.items()
        ]

    def _number_of(self, pid: int) -> int | None:
        return self.facts["awaited_worker_number"] if self.facts and pid == self.awaited_worker else None

    def _is_saving(self) -> bool:
        """A flush shows no sign of work however much it writes, and a wait for another thread looks like a deadlock."""
        stacks = self.rank.stacks
        flushes = any((kernel.doing(self.rank.pid, each.native_id) or "").startswith(FLUSHING) for each in stacks)
        return flushes or any(saves_in_background(each.frames) for each in stacks[1:])

    def _is_waiting(self) -> bool:
        """Whether it is other ranks that hold this one up. A pending collective alone does not show that."""
        facts, stacks = self.facts, self.rank.stacks
        if self.rank.frozen:  # the tracer's own thread holds the GIL only while CUDA does not answer it
            held_by_tracer = any(each.holds_gil and not each.frames for each in stacks[1:])
            return held_by_tracer and self.rank.frozen_state == "holds_gil"
        if not facts or not stacks or facts["ended"]:
            return False
        if facts["awaited_peer"] or facts["phase"] == "comm" or waits_for_peers(stacks[0].frames):
            return True
        if not self.collectives.pending or facts["phase"] == "data":
            return False
        return facts["waits_for_gpu"] or kernel.doing(self.rank.pid, stacks[0].native_id) in (None, WAITING_FOR_A_LOCK)

    def _works(self, subject: Process, family: list[int], waiting: bool, now: float) -> bool:
        """A host spins while it waits for a GPU, and a call that holds the GIL may spin for ever."""
        spins = waiting or subject.misses > 0 or bool(self.facts and self.facts["waits_for_gpu"])
        responder = subject.reply.answer["responder"] if subject.reply else None
        before, span_s = self._usage, now - self._looked_at
        self._usage = {pid: kernel.usage(pid, responder) for pid in family}
        stack = hash(tuple(subject.stacks[0].frames)) if subject.stacks and not subject.misses else 0
        working = bool(stack and self._seen and stack not in self._seen and not waiting)
        self._seen |= {stack} - {0}
        for pid in self._usage.keys() & before.keys():
            runnable, cpu, moved = (new - old for new, old in zip(self._usage[pid], before[pid], strict=True))
            computes = runnable >= _BUSY_RUNNABLE * span_s or cpu >= _BUSY_CPU * span_s
            working |= (computes and not spins) or moved >= _BUSY_BYTES_PER_S * span_s
        return working

    def _read_collectives(self, reply: Reply) -> None:
        facts = reply.answer["rank"]
        if reply.dumps != self._dumps or not reply.dumps:
            self._dumps = reply.dumps
            self.collectives = _recorded(reply.dumps, facts["groups"])
        if facts["awaited_peer"]:
            kind, group, peer = facts["awaited_peer"]
            if not any(each.is_p2p for each in self.collectives.pending):  # gloo records no sends or receives
                self.collectives.groups.setdefault(group, Group(ranks=facts["groups"].get(group, [])))
                self.collectives.pending.insert(0, Operation(group=group, kind=kind, peer=peer))
                self.collectives.precedent = None


def _recorded(dumps: list[bytes], members: dict[str, list[int]]) -> Collectives:
    """Each backend has a recorder. A group with two backends numbers them apart, so the one that is stuck counts."""
    found = []
    for text in dumps:
        with suppress(msgspec.MsgspecError):
            dump = msgspec.json.decode(text, type=flight.Dump, strict=False)
            found.append(flight.collectives_of(dump, members, flight.unfinished(dump)))
    found.sort(key=lambda each: not each.pending)
    for other in found[1:]:
        unused = [name for name, group in found[0].groups.items() if group.launched is None]
        found[0].groups.update({name: other.groups[name] for name in unused})
    return found[0] if found else Collectives()
