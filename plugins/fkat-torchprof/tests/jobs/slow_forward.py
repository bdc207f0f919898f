"""Five steps whose forward pass sleeps, in the loop that the argument names."""

import sys
import time

import lightning
import torch

network = torch.nn.Linear(8, 1)


def compute_loss(batch):
    time.sleep(0.1)
    return network(batch).square().mean()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network

    def training_step(self, batch):
        return compute_loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


batches = torch.randn(5, 4, 8)
if sys.argv[1] == "lightning":
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(Module(), torch.utils.data.DataLoader(batches, batch_size=None))
else:
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
    for batch in batches:
        compute_loss(batch).backward()
        optimizer.step()
