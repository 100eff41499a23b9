"""A Lightning job with one fault, which its argument names."""

import time

import lightning
import numpy as np
import torch
from common import FAULT, images, network, watch
from lightning.fabric.plugins.environments import TorchElasticEnvironment


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch, index):
        inputs, labels = batch
        loss = torch.nn.functional.cross_entropy(self.net(inputs), labels)
        if FAULT == "lightning_metric":
            with watch:
                levels = len(np.unique(inputs.numpy().repeat(24)))  # GUILTY lightning_metric
            self.log("levels", float(levels))
        if FAULT == "lightning_request":
            with watch:
                time.sleep(0.01)  # GUILTY lightning_request
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)


class Monitor(lightning.Callback):
    def on_after_backward(self, trainer, module):
        if FAULT == "lightning_callback":
            with watch:
                torch.linalg.svdvals(module.net[4].weight.grad.view(245, 256).repeat(2, 2))  # GUILTY lightning_callback

    def on_train_batch_end(self, *_):
        watch.steps += 1


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=50,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    callbacks=[Monitor()],
    plugins=[TorchElasticEnvironment()],
)
trainer.fit(Classifier(), torch.utils.data.DataLoader(images(), 16))
