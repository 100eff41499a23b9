"""A made-up job with tensor, data and pipeline parallelism, and the Flight Recorder dumps that NCCL would give.

Each host launches operations ahead of its GPU, as far as its next synchronisation. Each GPU runs them in order.
"""

from collections import Counter

SYNC_EVERY = 7


class Job:
    def __init__(self, tensor=4, data=2, steps=3):
        self.stage_size = tensor * data
        self.world_size = 2 * self.stage_size
        self.groups = [tuple(range(self.world_size))]
        self.groups += [tuple(range(first, first + tensor)) for first in range(0, self.world_size, tensor)]
        self.groups += [tuple(range(first, first + self.stage_size)) for first in (0, self.stage_size)]
        self.groups += [(rank, rank + self.stage_size) for rank in range(self.stage_size)]
        self.programs = [self._program(rank, steps) for rank in range(self.world_size)]

    def own_groups(self, rank):
        return [number for number, ranks in enumerate(self.groups) if rank in ranks]

    def _program(self, rank, steps):
        world, tensor, stage, pipe = self.own_groups(rank)
        first = rank < self.stage_size
        layer = [(tensor, "_all_gather_base"), (stage, "all_to_all"), (tensor, "_reduce_scatter_base")] * 2
        step = [*layer, (pipe, "send 0->1"), (pipe, "recv 0<-1"), *layer]
        step = step if first else [(pipe, "recv 1<-0"), *layer, *layer, (pipe, "send 1->0")]
        counts, program = Counter(), []
        for group, name in [*step, (world, "all_reduce")] * steps:
            counts[group] += 1
            program.append((group, counts[group], name))
        return program

    def run(self, stops):
        """`stops` has the number of operations after which a rank's host freezes."""
        self.launched, self.done = [0] * self.world_size, [0] * self.world_size
        moved = True
        while moved:
            moved = False
            for rank, program in enumerate(self.programs):
                ahead = (self.done[rank] // SYNC_EVERY + 1) * SYNC_EVERY
                self.launched[rank] = min(ahead, len(program), stops.get(rank, len(program)))
            for rank in range(self.world_size):
                if (at := self._at(rank)) and all(self._at(peer) == at for peer in self.groups[at[0]]):
                    moved = True
                    for peer in self.groups[at[0]]:
                        self.done[peer] += 1

    def _at(self, rank):
        return self.programs[rank][self.done[rank]][:2] if self.done[rank] < self.launched[rank] else None

    def dump(self, rank, only_active=True, unreported=0):
        """`unreported` operations have completed, but the GPU failed before it said so."""
        own, done = self.own_groups(rank), max(0, self.done[rank] - unreported)
        status = {str(local): {"last_enqueued_collective": -1} for local in range(len(own))}
        entries = []
        for index, (group, number, name) in enumerate(self.programs[rank][: self.launched[rank]]):
            status[str(own.index(group))]["last_enqueued_collective"] = number
            p2p = " " in name
            entry = {"process_group": (str(group), "undefined"), "pg_id": own.index(group), "op_id": number}
            entry |= {"collective_seq_id": number * (not p2p), "p2p_seq_id": number * p2p, "is_p2p": p2p}
            entry |= {"profiling_name": f"nccl:{name}", "state": "completed" if index < done else "scheduled"}
            entries += [entry] * (index >= done or not only_active)
        config = {str(group): {"desc": "undefined", "ranks": str(list(self.groups[group]))} for group in own}
        return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": entries}
