"""A model, a loader and a data set that refuse to be measured or tested for truth."""

import torch
import torch.distributed as dist
import toy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset


class NoLength:
    def __len__(self):
        raise RuntimeError("the length is not known")


class Net(NoLength, toy.Net):
    pass


class Loader(NoLength, DataLoader):
    pass


class Stream(NoLength, IterableDataset):
    def __iter__(self):
        return ((torch.randn(8), torch.randn(1)) for _ in range(toy.SAMPLES // 2))


args = toy.arguments()
dist.init_process_group("gloo")
toy.train(args, DistributedDataParallel(Net()), Loader(Stream(), args.batch))
