"""One tiny model under each framework, for measuring what an observer adds. Each asks `goes_on` in every step."""

import collections
import sys

import torch
from torch.utils.data import DataLoader, TensorDataset

BATCHES = 20_000
LONG = 10**7


def _parts():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.SiLU(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1))
    return net, TensorDataset(torch.randn(4 * BATCHES, 16), torch.randn(4 * BATCHES, 1))


def loop(goes_on, observers=()):
    net, data = _parts()
    optimizer, batches = torch.optim.AdamW(net.parameters(), lr=0.001), DataLoader(data, batch_size=4)
    while True:
        for inputs, targets in batches:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(net(inputs), targets).backward()
            optimizer.step()
            if not goes_on():
                return


def lightning(goes_on, observers=()):
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.loggers import CSVLogger

    class Model(LightningModule):
        def training_step(self, batch, batch_idx):
            self.trainer.should_stop = not goes_on()
            return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.001)

    model, quiet = Model(), ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    model.net, data = _parts()
    options = dict.fromkeys(quiet, False) | {"accelerator": "cpu", "logger": CSVLogger("csv"), "max_epochs": -1}
    Trainer(callbacks=list(observers), **options).fit(model, DataLoader(data, batch_size=4))


def transformers(goes_on, observers=()):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def forward(self, inputs, labels):
            trainer.control.should_training_stop = not goes_on()
            return {"loss": torch.nn.functional.mse_loss(self.net(inputs), labels)}

    def collate(rows):
        return dict(zip(("inputs", "labels"), map(torch.stack, zip(*rows, strict=True)), strict=True))

    model = Model()
    model.net, data = _parts()
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "remove_unused_columns": False}
    arguments = TrainingArguments("out", per_device_train_batch_size=4, max_steps=LONG, use_cpu=True, **quiet)
    trainer = Trainer(model, arguments, collate, data, callbacks=list(observers))
    trainer.train()


class CallCounter:
    """The Python functions that the training thread enters, by file and name, between `start` and `stop`."""

    def start(self):
        self.calls = collections.Counter()
        sys.setprofile(self._see)

    def stop(self):
        sys.setprofile(None)
        return self.calls

    def _see(self, frame, event, argument):
        if event == "call":
            self.calls[f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])} {frame.f_code.co_qualname}"] += 1
