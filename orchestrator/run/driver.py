"""Running plans on Ray: `run_plan` for one, a `Driver` for several on the same nodes and warm parents."""

import functools
import os
import resource
import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stallscope.errors import InputError, Interrupted
from stallscope.host.machine import allowed_cores

from ..compute.capacity import ClusterNode, local_gpus, nodes_needed, refusal, suitable, with_ranks
from ..compute.embedded import connect
from ..node.environment import LOOPBACK
from ..progress import say
from ..sweep.plan import Plan, PlannedTrial
from .writer import RunWriter, run_record

if TYPE_CHECKING:
    from ..compute.placement import Member, NodePool
    from ..node.actor import Origin


@dataclass(frozen=True)
class Outcome:
    """The plan's trials by id, those from before a resume included."""

    path: Path
    ok: list[str]
    failed: list[str]

    @property
    def exit_code(self) -> int:
        return 1 if self.failed else 0


class Driver:
    """Ray starts when it is first needed, so that bad input is refused without it.

    With no address it is an embedded one, and ranks get this process's environment as it is now.
    `wait_s` is how long a cluster's nodes may take to join.
    """

    def __init__(self, address: str | None = None, wait_s: float = 0, runtime_env: dict[str, Any] | None = None):
        self._address, self._wait_s, self._runtime_env = address, wait_s, runtime_env
        self._env = dict(os.environ)  # Ray changes it, and the limit on open files
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._resources = ExitStack()
        self._connected = False
        self._say_once = functools.cache(say)
        self._embedded_folder: str | None = None
        self._pool: NodePool | None = None

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources:
            if self._address is not None:  # an embedded Ray ends all that is below it
                self._release()
        self._connected, self._pool = False, None

    def nodes(self) -> list[ClusterNode]:
        self._connect()
        from ..compute.placement import live_nodes

        return live_nodes()

    def run(
        self,
        plan: Plan,
        out: Path,
        *,
        resume: bool = False,
        extend: bool = False,
        fresh: bool = False,
        profile: bool | None = None,
    ) -> Outcome:
        """`resume` runs what `out` lacks of the same plan. `extend` also lets the plan add configs and repeats."""
        with RunWriter(out, run_record(plan, fresh, profile), resume=resume, extend=extend) as writer:
            done = writer.results()
            missing = [trial for trial in plan.trials if trial.id not in done]
            if resume and not plan.auto_repeats:
                say(f"{out} has {len(plan.trials) - len(missing)} of {len(plan.trials)} trials")
            if missing or plan.auto_repeats:
                self._execute(plan, missing, writer, fresh, profile)
            done = writer.results()
        planned = writer.planned() if plan.auto_repeats else [trial.id for trial in plan.trials]
        ok = [trial for trial in planned if trial in done and done[trial].get("status") == "ok"]
        return Outcome(out, ok, [trial for trial in planned if trial not in ok])

    def _execute(
        self, plan: Plan, missing: list[PlannedTrial], writer: RunWriter, fresh: bool, profile: bool | None
    ) -> None:
        before = writer.hosts()
        lanes = self._reserve(plan, before)
        hosts = {member.node.host for lane in lanes for member in lane}
        new = sorted(hosts - before)
        moved = new and before - hosts
        notes = [f"it ran with {', '.join(new)} in place of a node that earlier trials had"] if moved else []
        from .execution import Execution

        plan = with_ranks(plan, min(member.node.gpus for lane in lanes for member in lane) or 1)
        try:
            Execution(plan, writer, self._origin(), fresh, profile, notes, self._say_once).run(missing, lanes)
        except BaseException as error:
            if not isinstance(error, Interrupted):  # a node may be lost, so the next plan reserves anew
                self._release()
            raise

    def _connect(self) -> None:
        if not self._connected:
            say("starting Ray" if self._address is None else "connecting to Ray")
            self._embedded_folder = self._resources.enter_context(connect(self._address, self._runtime_env))
            self._connected = True

    def _suitable_nodes(self, plan: Plan) -> list[ClusterNode]:
        embedded = self._address is None
        if embedded:
            own = ClusterNode("", socket.gethostname(), LOOPBACK, len(allowed_cores()), local_gpus())
            if reason := refusal([own], plan, embedded):
                raise InputError(reason)
        deadline, seen = time.monotonic() + self._wait_s, None
        while reason := refusal(nodes := self.nodes(), plan, embedded):
            if time.monotonic() >= deadline:
                raise InputError(reason)
            if seen != (seen := len(nodes)):
                say(f"waiting for nodes to join: {len(suitable(nodes, plan))} of {nodes_needed(plan)} are there")
            time.sleep(1)
        return suitable(nodes, plan)

    def _reserve(self, plan: Plan, earlier_hosts: set[str]) -> "list[list[Member]]":
        """Disjoint groups of nodes, one for each trial that may run at a time."""
        candidates, size = self._suitable_nodes(plan), nodes_needed(plan)
        wanted = min(plan.parallel, plan.repeats)
        count = size * min(wanted, len(candidates) // size)
        if count < size * plan.parallel:
            say(f"note: parallel is {count // size}, not {plan.parallel}: each lane needs its own nodes and repeats")
        if len(same := [node for node in candidates if node.host in earlier_hosts]) >= count:
            candidates = same
        held = [member for member in self._pool.members if member.node in candidates] if self._pool else []
        if len(held) < count:
            from ..compute.placement import NodePool

            self._release()
            self._pool = NodePool(candidates, count, self._embedded_folder)
            held = self._pool.members
        return [held[first : first + size] for first in range(0, count, size)]

    def _release(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.release()

    def _origin(self) -> "Origin":
        from ..compute.placement import has_uploaded_folder
        from ..node.actor import PACKAGE, Origin

        if self._address is None:
            return Origin(PACKAGE, env=self._env, open_files=self._open_files)
        uploaded = (self._runtime_env or {}).get("working_dir") or (os.getcwd() if has_uploaded_folder() else None)
        return Origin(PACKAGE, uploaded and os.path.abspath(uploaded))


def run_plan(
    plan: Plan,
    out: Path,
    *,
    address: str | None = None,
    wait_s: float = 0,
    resume: bool = False,
    fresh: bool = False,
    profile: bool | None = None,
) -> Outcome:
    with Driver(address, wait_s) as session:
        return session.run(plan, out, resume=resume, fresh=fresh, profile=profile)
