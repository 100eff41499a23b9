"""Sets a variable that torch reads on import."""

import os

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MKL_NUM_THREADS"] = "1"

import torch

torch.save({"step": 1}, "checkpoint.pt")
print("threads:", torch.get_num_threads())
