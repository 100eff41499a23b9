"""Leaves its output files open and its work unfinished, then ends as its first argument says."""

import atexit
import gzip
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
import zipfile
from pathlib import Path

ending, *libraries = sys.argv[1:]

archive = zipfile.ZipFile("archive.zip", "w")
archive.writestr(zipfile.ZipInfo("loss.txt"), "0.25")
packed = gzip.GzipFile("log.gz", "wb", mtime=0)
packed.write(b"step 1")
text = open("log.txt", "w")  # noqa: SIM115
text.write("step 1")
scratch = tempfile.TemporaryDirectory(dir=".")
atexit.register(Path("exit-handler").touch)
weakref.finalize(archive, Path("finalizer").touch)


class Summary:
    def __init__(self):
        self.file = os.open("summary.txt", os.O_WRONLY | os.O_CREAT)

    def __del__(self):
        os.write(self.file, ending.encode())  # it needs the module's globals


if not libraries:  # one that holds this module makes Python clear its globals one by one
    summary = Summary()

if "tables" in libraries:
    import h5py
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"loss": [0.5, 0.25]})
    writer = pq.ParquetWriter("losses.parquet", table.schema)
    writer.write_table(table)
    store = h5py.File("weights.h5", "w")
    store.create_dataset("weights", data=[1.0, 2.0], track_times=False)

if "torch" in libraries:
    import torch

    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.full((2,), float(index))

    class Model(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch).sum()

    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(Model(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(Numbers(), num_workers=1, persistent_workers=True)
    for batch in loader:
        model(batch).backward()
        optimizer.step()
    text.write(repr(model.module.weight.tolist()))


def write_late():
    threading.main_thread().join()
    time.sleep(0.1)
    Path("thread").touch()


threading.Thread(target=write_late).start()
# It goes on once the test, which has seen the job end, closes the pipe that is its input.
upload = ["sh", "-c", "read -r line; echo done > uploaded"]
subprocess.Popen(upload, start_new_session=True, stderr=subprocess.DEVNULL)

if ending == "fork" and (child := os.fork()):
    os.waitpid(child, 0)
elif ending == "raise":
    raise KeyError("gone")
elif ending == "interrupt":
    raise KeyboardInterrupt
elif ending == "killed-late":
    atexit.register(signal.raise_signal, signal.SIGTERM)
elif ending == "exit-late":
    atexit.register(os._exit, 7)
