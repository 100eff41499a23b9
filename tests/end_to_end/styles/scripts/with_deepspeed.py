"""DeepSpeed's ZeRO on its CPU accelerator, with two groups of parameters and accumulation. The variant is the stage."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import toy

args = toy.arguments()
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it serves inference, and takes a minute to compile
deepspeed.init_distributed("gloo")
model = toy.Net()
optimizer = torch.optim.AdamW([{"params": model.first.parameters()}, {"params": model.rest.parameters()}])
config = {
    "train_micro_batch_size_per_gpu": args.batch,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {
        "stage": int(args.variant),
        "reduce_bucket_size": 200_000,
        "stage3_param_persistence_threshold": 0,
    },
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for _ in range(2 * toy.EPOCHS):
    for inputs, targets in toy.sharded(args):
        loss = torch.nn.functional.mse_loss(engine(inputs), targets)
        engine.backward(loss)
        engine.step()
        toy.log(args, loss=loss.item())
