"""Lightning on two GPUs, with validation and a checkpoint. It starts rank 1 itself."""

import lightning
import torch
from torch.utils.data import DataLoader


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 8)

    def training_step(self, batch, index):
        torch.cuda._sleep(20_000_000)
        return self.net(batch).sum()

    def validation_step(self, batch, index):
        self.log("validation_loss", self.net(batch).sum(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    trainer = lightning.Trainer(accelerator="gpu", devices=2, strategy="ddp", max_epochs=2, enable_progress_bar=False)
    trainer.fit(Task(), DataLoader(torch.zeros(96, 8), 4, pin_memory=True), DataLoader(torch.zeros(16, 8), 4))
