"""Usage: FOLDER NAME... Traces sharded.py once for each name, such as fsdp2-slow, from one import."""

import importlib
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))
from benchmarks.launch import run_job

LIBRARIES = {"accelerate": "accelerate", "trainer": "transformers.trainer", "lightning": "lightning"}

os.environ.update(CUDA_MODEL_SPIN="0", HF_HUB_OFFLINE="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
importlib.import_module("torch.distributed.pipelining")
for name in sys.argv[2:]:
    words = name.split("-")
    if words[0] in LIBRARIES:
        importlib.import_module(LIBRARIES[words[0]])

    def enter(rank, words=words):
        os.chdir(sys.argv[1])
        os.environ.update(TORCHELASTIC_RUN_ID="none", GROUP_RANK="0")
        if "slow" in words:
            os.environ["CUDA_MODEL_P2P_GBS"] = "0.2"

    script = Path(__file__).resolve().with_name("sharded.py")
    run_job(script, words, Path(sys.argv[1], name), steps=10, warmup=3, enter=enter, timeout_s=60)
