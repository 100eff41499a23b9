"""Lightning, with accumulation and validation. Without a launcher it starts rank 1 itself."""

import lightning
import torch
import toy
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

args = toy.arguments()


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = toy.Net()

    def training_step(self, batch, index):
        loss = mse_loss(self.net(batch[0]), batch[1])
        toy.log(args, loss=loss.item())
        return loss

    def validation_step(self, batch, index):
        self.log("validation_loss", mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=args.variant or "ddp",
        max_epochs=toy.EPOCHS,
        accumulate_grad_batches=2,
        logger=False,
    )
    trainer.fit(
        Task(), DataLoader(toy.Points(args, 2 * toy.SAMPLES), args.batch), DataLoader(toy.Points(args, 16), args.batch)
    )
