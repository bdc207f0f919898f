"""A tiny Lightning job for tests' scripts to start from."""

import hashlib
import os

from harness.imports import without_collecting

with without_collecting():
    import lightning
    import torch
    from torch.utils.data import DataLoader, TensorDataset


def loader(batches=20, batch_size=4, **options):
    generator = torch.Generator().manual_seed(0)
    data = TensorDataset(*(torch.randn(batches * batch_size, width, generator=generator) for width in (16, 1)))
    return DataLoader(data, batch_size=batch_size, **options)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.SiLU(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1))


class Model(lightning.LightningModule):
    """Override `at(step)` to do something inside each training step."""

    def __init__(self):
        super().__init__()
        self.net = network()

    def at(self, step):
        pass

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        self.at(self.global_step + 1)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def trainer(**options):
    """Quiet, on the CPU, and under DDP if a launcher has set WORLD_SIZE."""
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    ranks = {"devices": int(size), "strategy": "ddp"} if (size := os.environ.get("WORLD_SIZE")) else {"devices": 1}
    length = {} if "max_steps" in options else {"max_epochs": 1}
    return lightning.Trainer(**{"accelerator": "cpu", **quiet, **ranks, **length, **options})


def fingerprint(model):
    """Equal only for weights that are equal bit for bit."""
    return hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())).hexdigest()
