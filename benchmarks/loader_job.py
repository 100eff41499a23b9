"""The digits workload with a loader that can be set up badly, for the prediction and tuning benchmarks."""

import argparse
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset

from stallscope.workloads import digits, storage

DATA = storage.cache_folder("loader-job")


def prepare() -> None:
    """Call it before the trials: it generates the data once, and brings it into the page cache."""
    storage.generate_once(DATA, digits.generate)
    for path in DATA.glob("*/*"):
        path.read_bytes()


class Remote(digits.Digits):
    latency_s = 0.0

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if self.latency_s:
            time.sleep(self.latency_s)
        return super().__getitem__(index)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--latency-ms", type=float, default=0, help="of a remote store, for each sample")
    parser.add_argument("--decode-rounds", type=int, default=0)
    parser.add_argument("--epoch", type=int, default=128, help="batches")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    dist.init_process_group("gloo")
    images = Remote(DATA, decode_rounds=args.decode_rounds)
    images.latency_s = args.latency_ms / 1000
    dataset = Subset(images, range(8 * args.epoch * dist.get_world_size()))
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=8, sampler=sampler, num_workers=args.workers)
    model = DistributedDataParallel(digits.build_model(args.width))
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    for epoch in range(1000):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()


if __name__ == "__main__":
    main()
