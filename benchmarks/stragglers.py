"""python -m benchmarks.stragglers FOLDER [--runs DIR]

Converts each recording of ByteDance's StragglerAnalysis in FOLDER (trace-NAME.parquet, with meta-NAME.yaml) into a run
folder, and prints what the ordinary analysis says of it as a line of JSON. `slowdown` is the step over the step without
its `straggler` time. The exit code is 1 if a recording with a known answer gets another.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import yaml

from stallscope.analysis.report.build import build_report
from stallscope.schema import FORMAT
from stallscope.schema.parallel import Group, Pipeline
from stallscope.schema.records import RankRecord, RunRecord, TrialRecord
from stallscope.store.files import create_run, write_json
from stallscope.store.parquet import write_table


class Published(NamedTuple):
    rank: int | None
    stage: int | None
    slowdown: float


PUBLISHED = {"AR": Published(0, None, 1.97), "ST": Published(None, 3, 1.18)}
TOLERANCE = 0.05

# The recordings' operations, as parts of a step, and as collectives with the dimension of the mesh that they span.
WORK = {"forward-compute": "forward", "backward-compute": "backward", "optimizer": "optimizer", "gc": "gc"}
COLLECTIVES = {
    "params-all-gather": ("all_gather", "dp"),
    "grads-reduce-scatter": ("reduce_scatter", "dp"),
    "separate-grads-all-reduce": ("all_reduce", "dp"),
    "embedding-grads-all-reduce": ("all_reduce", "embedding"),
    "layernorm-grads-all-reduce": ("all_reduce", "tp"),
    "optimizer-clip-main-grad": ("all_reduce", "world"),
    "forward-send": ("send", "pp"),
    "forward-recv": ("recv", "pp"),
    "backward-send": ("send", "pp"),
    "backward-recv": ("recv", "pp"),
}
_MESSAGE = "(?:forward|backward)-(?:send|recv)"


def convert(trace: Path, out: Path) -> None:
    """The recordings have sampled steps, which are laid end to end, and one rank of each tensor-parallel group."""
    meta = yaml.safe_load(trace.with_name(trace.name.replace("trace-", "meta-", 1)).with_suffix(".yaml").read_text())
    ops = _without_empty_messages(_operations(trace))
    places = ops.groupby("rank")[["dp_rank", "stage"]].first()
    groups = _groups(places)
    configs = [{"id": "c00", "settings": {}}]
    run = create_run(out, RunRecord(format=FORMAT, source="import", script=trace.name, args=[], configs=configs))
    trial, lengths = run.trial("c00-r0"), ops.groupby("step")["end"].max()
    for rank, own in ops.groupby("rank"):
        collectives = _collectives(own, places, groups)
        passes = own[own["optype"].str.endswith("-compute")]
        tables = {"steps": _steps(own, collectives, lengths), "collectives": collectives, "passes": _passes(passes)}
        for name, rows in tables.items():
            write_table(trial.table(name, rank), name, dict(rows.assign(rank=rank).items()))
        mine = {name: group for name, group in groups.items() if rank in group["ranks"]}
        record = RankRecord(rank=rank, world_size=meta["world_size"], state="finished", timeline="device", groups=mine)
        record["styles"] = ["zero", "pipeline"] if meta["pp_size"] > 1 else ["zero"]
        if meta["pp_size"] > 1:
            record["pipeline"] = Pipeline(
                schedule="1F1B" if meta["vpp_size"] == 1 else "interleaved 1F1B",
                stages=sorted(set(passes["gmc"].tolist())),
                stage_count=meta["pp_size"] * meta["vpp_size"],
                microbatches=int(tables["passes"]["microbatch"].max()) + 1,
                group=f"pp{places.loc[rank, 'dp_rank']}",
            )
        write_json(trial.rank_record(rank), record)
    write_json(trial.record, TrialRecord(id="c00-r0", config="c00", repeat=0, ranks=meta["world_size"], status="ok"))


def _operations(trace: Path) -> pd.DataFrame:
    """In order of time, with steps numbered from 0, and `start` and `end` in nanoseconds from the first."""
    ops = pd.read_parquet(trace).astype({"optype": str, "rank": int, "stage": int, "dp_rank": int})
    batches = {name: re.findall(_MESSAGE, name) or [name] for name in ops["optype"].unique()}  # one name may hold two
    ops = ops.assign(optype=ops["optype"].map(batches)).explode("optype", ignore_index=True).astype({"optype": str})
    if unknown := sorted(set(ops["optype"]) - WORK.keys() - COLLECTIVES.keys()):
        raise SystemExit(f"{trace} has the unknown operation {unknown[0]!r}: add it to WORK or COLLECTIVES")
    ops["step"] = ops["step"].rank(method="dense").astype(int) - 1
    start = (ops["start_ts"].astype(float) * 1e9).astype("int64")
    start -= start.groupby(ops["step"]).transform("min")
    end = start + (ops["duration"].astype(float) * 1e9).astype("int64")
    began = ops["step"].map(end.groupby(ops["step"]).max().cumsum().shift(fill_value=0))
    return ops.assign(start=start + began, end=end + began).sort_values(["start", "end"], ignore_index=True)


def _without_empty_messages(ops: pd.DataFrame) -> pd.DataFrame:
    """An interleaved schedule also records sends and receives that had no peer, which would put the others out of step.

    They come before a step's first pass, after its last, or at either end of the model. The rest each have a pass.
    """
    last, empty = ops["gmc"].max(), []
    direction, _, action = (part for _, part in ops["optype"].str.partition("-").items())
    chosen = direction.isin(["forward", "backward"])
    start, middle, chunk = (each.to_numpy() for each in (ops["start"], (ops["start"] + ops["end"]) // 2, ops["gmc"]))
    actions = action.to_numpy()
    for (_, _, way), rows in ops[chosen].groupby(["rank", "step", direction[chosen]]).groups.items():
        passes, sends, receives = (rows.to_numpy()[actions[rows] == each] for each in ("compute", "send", "recv"))
        inlet, outlet = (0, last) if way == "forward" else (last, 0)
        # Sends are counted from the first pass and receives from the last, since the first receive may be missing.
        for messages, paired, edge, sign in ((sends, passes, outlet, 1), (receives[::-1], passes[::-1], inlet, -1)):
            has_peer = chunk[paired] != edge
            if len(paired) and len(messages) > has_peer.sum():
                inside = messages[sign * start[messages] > sign * middle[paired[0]]]
                if len(inside) > has_peer.sum():
                    inside = inside[: len(paired)][has_peer[: len(inside)]]
                empty += np.setdiff1d(messages, inside).tolist()
    return ops.drop(index=empty)


def _groups(places: pd.DataFrame) -> dict[str, Group]:
    def along(name: str, fixed: str, ranks: pd.DataFrame) -> Iterator[tuple[str, Group]]:
        for index, members in ranks.groupby(fixed):
            yield f"{name}{index}", Group(ranks=members.index.tolist(), name=name)

    ends = places[places["stage"].isin([0, places["stage"].max()])]
    return {
        "world": Group(ranks=places.index.tolist(), name="world"),
        **dict(along("dp", "stage", places)),
        **dict(along("pp", "dp_rank", places)),
        **dict(along("embedding", "dp_rank", ends)),
        **dict(along("tp", "rank", places)),
    }


def _collectives(own: pd.DataFrame, places: pd.DataFrame, groups: dict[str, Group]) -> pd.DataFrame:
    """A rank waits for a collective from when its other work, and its earlier waits, have ended."""
    rank, (replica, stage) = int(own["rank"].iloc[0]), own[["dp_rank", "stage"]].iloc[0]
    rows = own[own["optype"].isin(COLLECTIVES)].copy()
    rows["kind"], dimension = (rows["optype"].map({op: each[i] for op, each in COLLECTIVES.items()}) for i in (0, 1))
    rows["group"] = dimension.map({group["name"]: name for name, group in groups.items() if rank in group["ranks"]})
    rows["group_size"] = rows["group"].map({name: len(group["ranks"]) for name, group in groups.items()})
    stages = places["stage"].max() + 1
    for direction, onward in (("forward", 1), ("backward", -1)):
        for kind, source in (("send", stage), ("recv", (stage - onward) % stages)):
            channel = f"pp{replica}:{direction} {source}>{(source + onward) % stages}"
            rows.loc[rows["optype"] == f"{direction}-{kind}", ["group", "group_size"]] = channel, 2
    rows["seq"] = rows["step"] * 2**20 + rows.groupby(["step", "group"]).cumcount()

    rows = rows.sort_values(["end", "start"])
    # The times have only seven digits, so neighbours overlap a little. Work is placed before or after by its middle.
    work = own[own["optype"].isin(WORK) & (own["end"] > own["start"])]
    earlier = np.searchsorted((work["start"] + work["end"]) // 2, rows["end"])
    busy_until = np.append(0, work["end"].cummax())[earlier]
    over = np.minimum(rows["end"], np.append(work["start"], own["end"].max())[earlier])
    together = rows.duplicated(["start", "end"])  # a send and a receive in one batch
    free = np.maximum(np.maximum(rows["start"], busy_until), over.shift(fill_value=0))
    rows["exposed_ns"] = (over - free).clip(lower=0)
    rows["start_ns"] = free.mask(together, free.shift(fill_value=0))
    done = np.append(0, ((work["end"] - work["start"]) * (work["optype"] != "gc")).cumsum())
    rows["model_ns"] = done[earlier] - done[np.searchsorted(work["step"], rows["step"])]
    rows["launch_time_ns"] = rows["start"]
    columns = ["step", "group", "seq", "kind", "group_size", "start_ns", "launch_time_ns", "exposed_ns", "model_ns"]
    return rows[columns]


def _steps(own: pd.DataFrame, collectives: pd.DataFrame, ends: pd.Series) -> pd.DataFrame:
    """Between its operations a GPU is idle, waiting for the host."""
    spent = (own["end"] - own["start"]).groupby([own["step"], own["optype"].map(WORK) + "_ns"]).sum()
    parts = spent.unstack(fill_value=0).assign(comm_ns=collectives.groupby("step")["exposed_ns"].sum())
    began = ends.shift(fill_value=0)
    host = (ends - began - parts.sum(axis=1)).clip(lower=0)
    return parts.assign(host_ns=host, start_ns=began, step_ns=ends - began, warmup=False).dropna().reset_index()


def _passes(passes: pd.DataFrame) -> pd.DataFrame:
    rows = {"step": passes["step"], "stage": passes["gmc"], "kind": passes["optype"].map(WORK)}
    rows["microbatch"] = passes.groupby(["step", "gmc", "optype"]).cumcount()
    return pd.DataFrame(rows | {"start_ns": passes["start"], "duration_ns": passes["end"] - passes["start"]})


def answer(run: Path) -> dict[str, Any]:
    trial = build_report(run)["trials"][0]
    verdict, step_ms = trial["verdict"], trial["step_ms"]
    found = {key: verdict[key] for key in ("cause", "rank", "stage")}
    lost_ms = trial["budget_ms"]["straggler"]
    found["slowdown"] = None if lost_ms is None else round(step_ms / (step_ms - lost_ms), 3)
    return found | {"findings": [finding["kind"] for finding in trial["findings"]], "summary": verdict["summary"]}


def is_right(found: dict[str, Any], published: Published) -> bool:
    named = found["stage"] == published.stage and published.rank in (None, found["rank"])
    return found["cause"] == "straggler" and named and abs(found["slowdown"] / published.slowdown - 1) <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=Path, help="keep the run folders here")
    options = parser.parse_args()
    if not (traces := sorted(options.folder.glob("trace-*.parquet"))):
        parser.error(f"{options.folder} has no file named trace-NAME.parquet")
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        for trace in traces:
            name = trace.stem.removeprefix("trace-")
            run = (options.runs or Path(scratch)) / name
            if not run.exists():
                shutil.rmtree(draft := run.with_name(f".{name}"), ignore_errors=True)
                convert(trace, draft)
                draft.rename(run)
            print(json.dumps({"recording": name} | (found := answer(run))), flush=True)
            if name in PUBLISHED and not is_right(found, PUBLISHED[name]):
                print(f"MISSED {name}: published is {PUBLISHED[name]}", file=sys.stderr)
                missed = True
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
