"""Plays out made-up programs on ranks that meet in groups and send to each other, and stores them as a run.

A program is a generator of the actions below. A collective ends `ms` after the last of its ranks has launched it.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from stallscope.store.files import create_run, write_json
from stallscope.store.parquet import write_table
from tests.support.played import MS, PARTS

MODEL = ("forward_ns", "backward_ns", "optimizer_ns")


@dataclass
class Message:
    group: str
    kind: str
    ms: float
    payload: int = 10**6
    ends: tuple = ()  # of a send or a receive


def work(part, ms, stage=None, microbatch=None):
    return "work", (part, ms, stage, microbatch)


def launch(*messages):
    return "launch", messages


def wait(*messages):
    """One wait for all of them. Those that have not been launched yet are launched now."""
    return "wait", messages


def one_f_one_b(rank, ranks, microbatches, length, link_ms=0.1):
    """A step of the stage that `rank` has among `ranks`. `length(kind, microbatch)` is that of a pass."""
    stage = ranks.index(rank)

    def to(kind, offset):
        if not 0 <= stage + offset < len(ranks):
            return []
        ends = (rank, ranks[stage + offset])[:: 1 if kind == "send" else -1]
        return [Message(f"pp{ranks[0]}:{ends[0]}>{ends[1]}", kind, link_ms, ends=ends)]

    def run(kind, microbatch):
        return work(kind, length(kind, microbatch), stage, microbatch)

    ahead = min(len(ranks) - stage, microbatches)
    for microbatch in range(ahead):
        yield wait(*to("recv", -1))
        yield run("forward", microbatch)
        if microbatch < ahead - 1:
            yield wait(*to("send", 1))
    for microbatch in range(microbatches):
        yield wait(*to("send", 1) * (microbatch + ahead <= microbatches), *to("recv", 1))
        yield run("backward", microbatch)
        more = microbatch + ahead < microbatches
        yield wait(*to("send", -1), *to("recv", -1) * more)
        if more:
            yield run("forward", microbatch + ahead)


class _Rank:
    def __init__(self, rank, groups, launches):
        self.rank, self.groups, self.launches = rank, groups, launches
        self.now, self.counts, self.pending, self.rows = 0, Counter(), {}, defaultdict(list)

    def clock(self, time):
        return time + (self.rank + 1) * 10**15 + time * self.rank // 10**5  # no two clocks agree, and they drift

    def play(self, program, steps):
        """Yields whenever it has to wait for another rank."""
        for step in range(steps):
            began, totals = self.now, dict.fromkeys([*PARTS, "validation_ns"], 0)
            place = {"rank": self.rank, "step": step}
            for action, value in program(self.rank, step):
                if action == "work":
                    self._work(place, totals, *value)
                    continue
                for message in value:
                    if id(message) not in self.pending:
                        self.counts[message.group] += 1
                        key = message.group, self.counts[message.group]
                        self.pending[id(message)] = key, message
                        self.launches[key][self.rank] = self.now
                if action == "wait":
                    yield from self._wait(place, totals, value)
            length = self.now - began - totals["validation_ns"]
            row = {"warmup": step < 2, "samples": 8, "start_ns": self.clock(began), "step_ns": length}
            self.rows["steps"].append(place | totals | row)

    def _work(self, place, totals, part, ms, stage, microbatch):
        if stage is not None:
            row = {"stage": stage, "microbatch": microbatch, "kind": part, "start_ns": self.clock(self.now)}
            self.rows["passes"].append(place | row | {"duration_ns": int(ms * MS)})
        totals[f"{part}_ns"] += int(ms * MS)
        self.now += int(ms * MS)

    def _wait(self, place, totals, messages):
        end = self.now
        for message in messages:
            key, _ = self.pending.pop(id(message))
            size = len(message.ends or self.groups[message.group]["ranks"])
            while len(self.launches[key]) < size:
                yield
            end = max(end, max(self.launches[key].values()) + int(message.ms * MS))
            share = 1 if message.ends else (size - 1) / size * (2 if message.kind == "all_reduce" else 1)
            row = {"group": key[0], "seq": key[1], "kind": message.kind, "group_size": size}
            row |= {"payload_bytes": message.payload, "wire_bytes": int(message.payload * share)}
            row |= {"start_ns": self.clock(self.now), "launch_time_ns": self.clock(self.launches[key][self.rank])}
            row |= {"exposed_ns": (end - self.now) * (message is messages[-1])}
            self.rows["collectives"].append(place | row | {"model_ns": sum(totals[name] for name in MODEL)})
        totals["comm_ns"] += end - self.now
        self.now = end


def play(path, program, groups, record=lambda rank: {}, steps=12, without=()):
    """`program(rank, step)` yields actions. `without` are tables and columns to leave out. Returns `path`."""
    count = 1 + max(rank for group in groups.values() for rank in group["ranks"])
    launches = defaultdict(dict)
    ranks = [_Rank(rank, groups, launches) for rank in range(count)]
    running = [rank.play(program, steps) for rank in ranks]
    while running:
        before = sum(map(len, launches.values())), len(running), sum(rank.now for rank in ranks)
        running = [each for each in running if next(each, "done") != "done"]
        assert before != (sum(map(len, launches.values())), len(running), sum(rank.now for rank in ranks)), "deadlock"
    configs = [{"id": "c", "settings": {}}]
    run = create_run(path, {"format": 1, "source": "trace", "script": "made up", "args": [], "configs": configs})
    trial = run.trial("t")
    for each in ranks:
        for table, rows in each.rows.items():
            if table not in without:
                columns = {key: [row[key] for row in rows] for key in rows[0] if key not in without}
                write_table(trial.table(table, each.rank), table, columns)
        own = {name: group for name, group in groups.items() if each.rank in group["ranks"]}
        facts = {"rank": each.rank, "host": "a", "state": "finished", "backend": "gloo", "groups": own}
        write_json(trial.rank_record(each.rank), facts | record(each.rank))
    write_json(trial.record, {"id": "t", "config": "c", "repeat": 0, "ranks": count})
    return path
