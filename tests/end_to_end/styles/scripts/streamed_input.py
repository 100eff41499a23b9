"""Input from a library that streams it, with and without a DataLoader. Each sample takes a millisecond on a core."""

import json
import time

import numpy as np
import torch
import toy
from torch.utils.data import DataLoader

SAMPLES = 48
args = toy.arguments()
library, _, through = args.variant.partition("-")
rows = np.random.default_rng(0).random((SAMPLES, 8), np.float32)


def decode(row):
    end = time.thread_time() + 0.001
    while time.thread_time() < end:
        pass
    return np.asarray(row, np.float32)


if library == "grain":
    import grain

    samples = grain.MapDataset.source(list(rows)).map(decode)
    batches = iter(samples.batch(4).to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=1)))
    assert isinstance(batches, grain.DatasetIterator)
    batches.get_state()
elif library == "webdataset":
    import webdataset

    with webdataset.TarWriter("shard.tar") as archive:
        for index, row in enumerate(rows):
            archive.write({"__key__": f"{index:04d}", "npy": row})
    samples = webdataset.WebDataset("shard.tar", shardshuffle=False).decode().map(lambda each: (decode(each["npy"]),))
    batches = samples.batched(4)
    batches = (
        each for (each,) in (webdataset.WebLoader(batches, batch_size=None, num_workers=1) if through else batches)
    )
else:
    import datasets

    with open("rows.jsonl", "w") as file:
        file.writelines(json.dumps({"row": row.tolist()}) + "\n" for row in rows)
    samples = datasets.load_dataset("json", data_files="rows.jsonl", split="train", streaming=True, cache_dir="cache")
    samples = samples.map(lambda each: {"row": decode(each["row"])})
    batches = (
        np.stack(each["row"]) for each in (DataLoader(samples, 4, num_workers=1) if through else samples.iter(4))
    )

model = toy.Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in batches:
    loss = model(torch.as_tensor(batch)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    toy.log(args, loss=loss.item())
