"""DDP on a single GPU: a process group whose other ranks do not exist, and a link that only takes time."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .work import keep_gpu_busy


def join(ranks: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore  # private: importing it registers the backend

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


def add_link(model: DistributedDataParallel, mbit_per_s: float | None) -> None:
    """Each bucket holds a side stream for as long as its bytes would take, as NCCL's kernel does. None is no cap."""

    def send(stream: torch.cuda.Stream, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        sent: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=[stream.device])
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            keep_gpu_busy(bucket.buffer().nbytes * 8 / mbit_per_s / 1e3 if mbit_per_s else 0)
            sent.set_result(bucket.buffer())
        return sent

    model.register_comm_hook(torch.cuda.Stream(), send)
