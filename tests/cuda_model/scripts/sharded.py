"""A model of 4 blocks under one parallel style. Each has 4 MiB of weights, and takes 3 ms forward and 6 ms backward."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

WIDTH = 1024
style, rank = sys.argv[1], int(os.environ["RANK"])
pace = 2 if "straggler" in sys.argv and rank == 1 else 1


class Work(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        torch.cuda._sleep(3_000_000 * pace)
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        torch.cuda._sleep(6_000_000 * pace)
        return gradient


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False, device="cuda")

    def forward(self, inputs):
        return Work.apply(self.linear(inputs))


def loop(model, run=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs = torch.ones(4, WIDTH, device="cuda")
    for _ in range(100):
        optimizer.zero_grad()
        run(inputs) if run else model(inputs).sum().backward()
        optimizer.step()


def by_hand():
    torch.cuda.set_device(rank)
    mesh = init_device_mesh("cuda", (2,))
    model = nn.Sequential(*(Block() for _ in range(4)))
    if style == "fsdp2":
        for block in model:
            fully_shard(block, mesh=mesh)
        loop(fully_shard(model, mesh=mesh))
    elif style == "fsdp":
        loop(FullyShardedDataParallel(nn.Sequential(*map(FullyShardedDataParallel, model))))
    elif style == "tensor":
        whole = torch.distributed.tensor.Replicate()
        loop(parallelize_module(model, mesh, {"*.linear": RowwiseParallel(input_layouts=whole)}))
    elif style == "pipeline":
        part, rows = model[2 * rank : 2 * rank + 2], torch.ones(2, WIDTH, device="cuda", requires_grad=True)
        given = rows if rank else rows.detach()
        stage = pipelining.PipelineStage(part, rank, 2, torch.device("cuda", rank), input_args=given, output_args=rows)
        schedule = pipelining.Schedule1F1B(stage, 2, nn.functional.mse_loss)
        loop(part, lambda inputs: schedule.step(target=inputs) if rank else schedule.step(inputs))
    elif style == "unseen":
        side, message = torch.cuda.Stream(), torch.ones(8, device="cuda")

        def run(inputs):
            model(inputs).sum().backward()
            with torch.cuda.stream(side):
                dist.all_reduce(message)
            torch.accelerator.current_stream().wait_stream(side)

        loop(model, run)


def with_accelerate():
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    wrapping = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["Block"]}
    accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2, **wrapping))
    model = nn.Sequential(*(Block() for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(torch.ones(400, WIDTH), 4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for inputs in loader:
        accelerator.backward(model(inputs).sum())
        optimizer.step()
        optimizer.zero_grad()


def with_trainer():
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(*(Block() for _ in range(4)))

        def forward(self, inputs):
            return {"loss": self.blocks(inputs).sum()}

    sharding = {"fsdp": True, "fsdp_config": {"transformer_layer_cls_to_wrap": ["Block"]}}
    options = TrainingArguments(
        "output", per_device_train_batch_size=4, report_to="none", disable_tqdm=True, **sharding
    )
    Trainer(Model(), options, train_dataset=[{"inputs": torch.ones(WIDTH)}] * 400).train()


def with_lightning():
    import lightning

    class Task(lightning.LightningModule):
        def configure_model(self):
            self.blocks = nn.Sequential(*(Block() for _ in range(4)))

        def training_step(self, batch, index):
            return self.blocks(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    strategy = lightning.pytorch.strategies.FSDPStrategy(auto_wrap_policy={Block})
    trainer = lightning.Trainer(accelerator="gpu", devices=2, strategy=strategy, max_epochs=1, barebones=True)
    trainer.fit(Task(), torch.utils.data.DataLoader(torch.ones(400, WIDTH), 4))


{"accelerate": with_accelerate, "trainer": with_trainer, "lightning": with_lightning}.get(style, by_hand)()
