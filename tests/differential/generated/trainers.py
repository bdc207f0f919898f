"""Trains a `Plan` under each bridge. The trainers are told to leave the batches as they are."""

import itertools

import lightning
import torch
import transformers
from torch import nn

from differential.trainers.transformers import Config, arguments
from harness import tiny


def loop(training, plan):
    class Model(nn.Module):
        def forward(self, batch):
            return plan.loss(batch)

    model = plan.subclass_model(Model)()
    model.parts = plan.parts()
    loader = plan.loader()
    validation_loader = plan.validation_loader()
    optimizer = plan.optimizer()
    for _ in range(plan.epochs):
        model.train()
        for batch in loader:
            training.begin(training.step + 1)
            plan.backward(model(batch))
            optimizer.step()
            optimizer.zero_grad()
        if plan.validates:
            model.eval()
            with torch.no_grad():
                print("validation loss", sum(model(batch).item() for batch in validation_loader))


def with_lightning(training, plan):
    class Model(lightning.LightningModule):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

        def training_step(self, batch):
            training.begin(training.step + 1)
            return plan.loss(batch)

        def validation_step(self, batch):
            print("validation loss", plan.loss(batch).item())

        def configure_optimizers(self):
            return plan.optimizer()

    model = plan.subclass_model(Model)()
    model.parts = plan.parts()
    training.trainer = tiny.trainer(
        max_epochs=plan.epochs, use_distributed_sampler=False, limit_val_batches=2 * plan.validates
    )
    training.trainer.fit(model, plan.loader(), plan.validation_loader())


def with_transformers(training, plan):
    class Model(transformers.PreTrainedModel):
        config_class = Config

        def forward(self, batch):
            training.begin(training.step + 1)
            return {"loss": plan.loss(batch)}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return plan.loader()

        def get_batch_samples(self, batches, count, device):
            return [{"batch": batch} for batch in itertools.islice(batches, count)], None

        def _prepare_inputs(self, inputs):
            return inputs

    model = plan.subclass_model(Model)(Config())
    model.parts = plan.parts()
    settings = transformers.TrainingArguments(**arguments(training) | {"max_steps": plan.steps})
    trainer = Trainer(model, settings, optimizers=(plan.optimizer(), None))
    trainer.remove_callback(transformers.PrinterCallback)  # it prints times
    trainer.train()


TRAINERS = {"loop": loop, "lightning": with_lightning, "transformers": with_transformers}
