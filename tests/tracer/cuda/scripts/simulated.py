"""Trains on the stand-in GPU. Usage: SCENARIO."""

import sys
import time

import torch
from stand_in import Gpu, Stream, on_gpu

import stallscope

scenario = sys.argv[1]
gpu = Gpu().attach()
gpu.init()
gpu.set_device(1)
gpu.tensors_on = None if scenario == "context_only" else 1
if scenario == "faults":
    gpu.set_device(0)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.1 if scenario == "starved" else 0.01)
        return torch.ones(100_000)  # 4 ms on the stand-in's bus


class Model(torch.nn.Linear):
    loaded = False

    def forward(self, rows):
        if not self.loaded:
            self.loaded = time.sleep(0.3) is None
        gpu.default.launch(20)
        return super().forward(rows)


model, side = Model(4, 1), Stream()
for step, batch in enumerate(torch.utils.data.DataLoader(Samples())):
    batch.pinned = scenario == "hidden"
    gpu.current = side if scenario == "hidden" and step > 1 else gpu.default
    batch.to("meta", non_blocking=True)
    gpu.current = gpu.default
    if scenario == "faults":
        gpu.default.launch(100)  # outside any model, as a CUDA graph's replay is
        gpu.synchronize()
        gpu.driver_allocations += 3
    loss = model(torch.ones(2, 4)).sum()
    loss.register_hook(lambda gradient: gpu.default.launch(40))
    loss.backward()
    if scenario == "faults":
        for _ in range(5):
            on_gpu(1.0).item(), float(on_gpu(1.0)), torch.tensor(1.0).item()
        gpu.capture = True
        model(torch.ones(2, 4))
        gpu.capture = False
    gpu.broken = scenario == "broken" and step >= 6
    stallscope.step()
    if scenario == "hidden" and step == 6:
        model.eval()
        with torch.no_grad():
            for _ in range(5):
                model(torch.ones(2, 4))
        model.train()
