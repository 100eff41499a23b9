"""Accelerate, which rebuilds the loader and wraps the optimizer."""

import torch
import toy
from accelerate import Accelerator
from torch.utils.data import DataLoader

args = toy.arguments()
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = toy.Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
loader = DataLoader(toy.Points(args, 2 * toy.SAMPLES), args.batch)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for _ in range(toy.EPOCHS):
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        toy.log(args, loss=loss.item())
accelerator.end_training()
