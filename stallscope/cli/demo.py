"""stallscope demo"""

import tempfile
from pathlib import Path

from stallscope.schema import Settings

from .options import REPEATS, Out, TrialOptions
from .running import dispatch

FAULTS: list[Settings] = [{}, {"network.bandwidth": "200Mbit"}, {"args.decode-rounds": 25}]


def demo(out: Out = None) -> None:
    """Train a small CNN on 2 CPU ranks three ways: as it is, over a slow link, and with heavy decoding."""
    from stallscope.orchestrator.compute.capacity import local_gpus
    from stallscope.orchestrator.sweep.plan import make_plan, workload_script

    base: Settings = {"ranks_per_node": 2, **({"env.CUDA_VISIBLE_DEVICES": ""} if local_gpus() else {})}
    with tempfile.TemporaryDirectory(prefix="stallscope-demo-") as folder:
        plan = make_plan(
            workload_script("digits"),
            [base | fault for fault in FAULTS],
            name="demo",
            args=["--data", str(Path(folder, "digits")), "--generate", "--samples", "1024"],
            writable=["digits"],
            steps=30,
            repeats=REPEATS,
            workdir=folder,
        )
        dispatch(plan, TrialOptions(out=out))
