"""The same model under Lightning."""

import lightning
import small
import torch


class Regressor(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.network = small.network()
        self.rate = rate

    def training_step(self, batch, batch_idx):
        return small.loss_of(self.network, batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", small.loss_of(self.network, batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.rate)


def trainer(**options):
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **options,
    )
