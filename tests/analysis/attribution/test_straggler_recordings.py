"""ByteDance's recordings of pipelined GPU jobs, and made-up ones in their format, through the ordinary analysis."""

import random
from pathlib import Path

import pandas as pd
import pytest

from benchmarks import stragglers
from stallscope.analysis.data.trial import load_run
from tests.support.played_mesh import Message, one_f_one_b, play, wait, work

RECORDINGS = Path(__file__).resolve().parents[4] / "shared" / "traces" / "bytedance"


@pytest.mark.skipif(not RECORDINGS.exists(), reason="the recordings are not here")
@pytest.mark.parametrize("name", stragglers.PUBLISHED)
def test_the_published_straggler_is_found(tmp_path, name):
    stragglers.convert(RECORDINGS / f"trace-{name}.parquet", tmp_path / "run")
    found = stragglers.answer(tmp_path / "run")
    assert stragglers.is_right(found, stragglers.PUBLISHED[name]), found


def recording(folder, stages, replicas, length):
    """Plays a job, and writes its operations as the recordings have them. Returns the file and the mean step."""
    ranks = stages * replicas
    groups = {f"pp{at}": {"ranks": list(range(at, at + stages))} for at in range(0, ranks, stages)}
    groups |= {f"dp{at}": {"ranks": list(range(at, ranks, stages))} for at in range(stages)}

    def program(rank, step):
        def pass_ms(kind, microbatch):
            return (10 if kind == "forward" else 20) * length(rank // stages, step, microbatch)

        yield from one_f_one_b(rank, groups[f"pp{rank - rank % stages}"]["ranks"], 4, pass_ms)
        yield wait(Message(f"dp{rank % stages}", "reduce_scatter", 1))
        yield wait(Message("world", "all_reduce", 1))
        yield work("optimizer", 2)

    played = play(folder / "played", program, groups | {"world": {"ranks": list(range(ranks))}}, steps=40)
    trial = load_run(played).trials[0]
    passes, rows, steps = (trial.frame(name) for name in ("passes", "collectives", "steps"))
    passes = passes.assign(optype=passes["kind"].astype(str) + "-compute", gmc=passes["stage"])
    source, target = (rows["group"].astype(str).str.extract(r":(\d+)>(\d+)")[end].astype(float) for end in (0, 1))
    message = (source < target).map({True: "forward-", False: "backward-"}) + rows["kind"].astype(str)
    named = (
        rows["kind"]
        .astype(str)
        .map({"reduce_scatter": "grads-reduce-scatter", "all_reduce": "optimizer-clip-main-grad"})
    )
    whole_wait = rows.groupby(["rank", "start_ns"])["exposed_ns"].transform("max")
    updates = steps[["rank", "step"]].assign(optype="optimizer", duration_ns=steps["optimizer_ns"], gmc=-1)
    updates["start_ns"] = steps["start_ns"] + steps["step_ns"] - steps["optimizer_ns"]
    ops = pd.concat([passes, updates, rows.assign(optype=named.fillna(message), duration_ns=whole_wait, gmc=-1)])
    began = steps.set_index(["rank", "step"])["start_ns"].reindex(pd.MultiIndex.from_frame(ops[["rank", "step"]]))
    ops["start_ts"] = ((ops["start_ns"] - began.to_numpy()) / 1e9).astype("float32")
    ops["duration"] = (ops["duration_ns"] / 1e9).astype("float32")
    ops["dp_rank"], ops["stage"] = divmod(ops["rank"], stages)
    ops[["dp_rank", "stage", "rank", "step", "optype", "start_ts", "duration", "gmc"]].to_parquet(
        folder / "trace-X.parquet"
    )
    (folder / "meta-X.yaml").write_text(f"pp_size: {stages}\nvpp_size: 1\nworld_size: {ranks}\n")
    return folder / "trace-X.parquet", steps["step_ns"].mean() / 1e6


@pytest.mark.parametrize(("stages", "replicas"), [(4, 2), (1, 4), (4, 1)])
def test_uneven_lengths_in_a_recording_name_no_rank(tmp_path, stages, replicas):
    def length(replica, step, microbatch):
        return random.Random(f"{replica} {step // 4}").sample([0.3] * 12 + [3.1] * 4, 16)[step % 4 * 4 + microbatch]

    trace, step_ms = recording(tmp_path, stages, replicas, length)
    stragglers.convert(trace, tmp_path / "run")
    found = stragglers.answer(tmp_path / "run")
    assert (found["cause"], found["rank"], found["stage"]) == ("straggler", None, None)
    assert "uneven_work" in found["findings"]
    assert found["slowdown"] == pytest.approx(step_ms / (30 * (4 + stages - 1) + 4), rel=0.05)
