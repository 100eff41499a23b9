"""A plain DDP loop with one fault, which its argument names."""

import copy
import gc
import io
import json
import pickle
import re
import threading
import time
import zlib

import numpy as np
import torch
import torch.distributed as dist
from common import FAULT, images, network, watch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

dist.init_process_group("gloo")
rank = dist.get_rank()
records = [{"name": f"sample {k}", "box": [k, k, 8.5, 8.5]} for k in range(1500)]
text, picture = json.dumps(records), Image.effect_noise((384, 384), 40).convert("RGB")
matrix, noise = np.random.rand(320, 320), np.random.bytes(400_000)


class Data(Dataset):
    tensors = images()

    def __len__(self):
        return len(self.tensors)

    def __getitem__(self, index):
        image, label = self.tensors[index]
        if FAULT == "parse_index":
            with watch:
                json.loads(text)  # GUILTY parse_index
        if FAULT == "scan_list":
            with watch:
                label = label + 0 * sum(each["box"][0] for each in records * 8)  # GUILTY scan_list
        if FAULT == "remote_read":
            with watch:
                time.sleep(0.001)  # GUILTY remote_read
        if FAULT == "worker_resize":
            picture.resize((512, 512), Image.Resampling.LANCZOS)  # GUILTY worker_resize
        if FAULT == "worker_matmul":
            mixed = matrix @ matrix @ matrix  # GUILTY worker_matmul
            image = image + float(mixed[0, 0] * 0)
        if FAULT == "worker_remote_read":
            time.sleep(0.003)  # GUILTY worker_remote_read
        if FAULT == "beside_busy_worker":
            time.sleep(0.0005)  # the worker keeps up, so this costs nothing
        return image, label


def collate(samples):
    if FAULT == "collate_copy":
        with watch:
            copy.deepcopy(records)  # GUILTY collate_copy
    return torch.utils.data.default_collate(samples)


def indices():
    while True:
        with watch:
            order = np.random.permutation(1_000_000)  # GUILTY reshuffle
        yield (order[:16] % 4096).tolist()


def histogram(module, inputs, output):
    with watch:
        np.percentile(output.detach().numpy(), [1, 50, 99])  # GUILTY forward_hook


def spy(gradient):
    with watch:
        time.sleep(0.008)  # GUILTY backward_hook


def overlap(logits):
    with watch:
        pairs = torch.cdist(logits.detach().repeat(90, 1), logits.detach().repeat(90, 1))  # GUILTY torch_metric
    return pairs[0, 0].item()


def index_in_background():
    while True:
        sorted(re.findall(r"\d+", text * 6), key=int)  # GUILTY gil
        time.sleep(0.02)


net = network()
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
batching = {"batch_sampler": indices()} if FAULT == "reshuffle" else {"batch_size": 16}
batches = iter(DataLoader(Data(), num_workers=int("worker" in FAULT), collate_fn=collate, **batching))
if FAULT == "forward_hook":
    net[0].register_forward_hook(histogram)
if FAULT == "backward_hook":
    net[0].weight.register_hook(spy)
if FAULT == "gil" and rank == 1:
    threading.Thread(target=index_in_background, daemon=True).start()
litter = [[k] for k in range(200_000 * (FAULT == "collect"))]

for step in range(50):
    inputs, labels = next(batches)
    optimizer.zero_grad()
    logits = model(inputs)
    loss = torch.nn.functional.cross_entropy(logits, labels)
    if FAULT == "torch_metric":
        score = overlap(logits)
    if FAULT == "periodic_metric" and step % 10 == 9:
        with watch:
            score = sum(k * k % 7 for k in range(1_500_000))  # GUILTY periodic_metric
    loss.backward()
    if FAULT == "gradient_log":
        with watch:
            line = json.dumps(net[2].weight.grad.tolist())  # GUILTY gradient_log
    optimizer.step()
    if FAULT == "rank_0_log" and rank == 0:
        with watch:
            time.sleep(0.012)  # GUILTY rank_0_log
    if FAULT == "beside_busy_worker":
        with watch:
            zlib.compress(noise)  # GUILTY beside_busy_worker
    if FAULT == "pickle_state":
        with watch:
            [pickle.dumps(records) for _ in range(12)]  # GUILTY pickle_state
    if FAULT == "checkpoint" and step % 5 == 0:
        with watch:
            torch.save([torch.ones(4) for _ in range(800)], io.BytesIO())  # GUILTY checkpoint
    if FAULT == "collect" and step % 5 == 0:
        with watch:
            gc.collect()  # GUILTY collect
    watch.steps += 1
