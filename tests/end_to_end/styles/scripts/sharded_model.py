"""Kinds of parallelism whose waits the probes cannot see."""

import torch
import torch.distributed as dist
import toy
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import init_device_mesh

args = toy.arguments()
mesh = init_device_mesh("cpu", (2,))
model, loader = toy.Net(), toy.sharded(args)
if args.variant == "fsdp":
    from torch.distributed.fsdp import FullyShardedDataParallel

    toy.train(args, FullyShardedDataParallel(model, device_id=torch.device("cpu")), loader)
elif args.variant == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    toy.train(args, fully_shard(model, mesh=mesh), loader)
elif args.variant == "tensor":
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    toy.train(args, parallelize_module(model, mesh, {"first": ColwiseParallel(), "rest.1": RowwiseParallel()}), loader)
elif args.variant == "replicate":
    from torch.distributed._composable import replicate

    toy.train(args, replicate(model), loader)
elif args.variant == "python-reducer":
    torch._dynamo.config.optimize_ddp = "python_reducer"
    toy.train(args, torch.nn.parallel.DistributedDataParallel(model), loader)
elif args.variant == "compiled-collective":
    averaged = torch.compile(lambda outputs: all_reduce(outputs.detach(), "sum", mesh) + outputs, backend="eager")
    model.register_forward_hook(lambda module, inputs, outputs: averaged(outputs))
    toy.train(args, model, loader)
else:
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank = dist.get_rank()
    part = model.rest if rank else model.first
    schedule = ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("cpu")), 2, torch.nn.functional.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), lr=0.01)
    for inputs, targets in [*loader] * toy.EPOCHS:
        optimizer.zero_grad()
        schedule.step(target=targets) if rank else schedule.step(inputs)
        optimizer.step()
