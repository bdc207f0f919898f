"""Ignite: its supervised trainer accumulates four batches, and handlers evaluate and save after each epoch."""

import statistics

import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import ModelCheckpoint
from ignite.metrics import Accuracy, Loss
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from corpus.support.data import digits
from corpus.support.truth import every_step, state_truth

ACCUMULATE = 4

torch.manual_seed(0)
train_pixels, test_pixels, train_labels, test_labels = map(torch.from_numpy, digits())
train_loader = DataLoader(TensorDataset(train_pixels, train_labels), batch_size=32, shuffle=True)
test_loader = DataLoader(TensorDataset(test_pixels, test_labels), batch_size=128)
model = nn.Sequential(
    nn.Unflatten(1, (1, 8, 8)),
    nn.Conv2d(1, 32, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(32, 64, 3),
    nn.ReLU(),
    nn.Flatten(),
    nn.Dropout(0.3),
    nn.Linear(64 * 6 * 6, 10),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
criterion = nn.CrossEntropyLoss()
trainer = create_supervised_trainer(model, optimizer, criterion, gradient_accumulation_steps=ACCUMULATE)
evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy(), "loss": Loss(criterion)})
trainer.add_event_handler(Events.EPOCH_COMPLETED, ModelCheckpoint("checkpoints"), {"model": model})
batch_losses = []


@trainer.on(Events.ITERATION_COMPLETED)
def keep_loss():
    batch_losses.append(trainer.state.output)


@trainer.on(Events.EPOCH_COMPLETED)
def evaluate():
    print(f"epoch {trainer.state.epoch}: loss {trainer.state.output:.4f}, test {evaluator.run(test_loader).metrics}")


trainer.run(train_loader, max_epochs=36)

starts = range(0, len(batch_losses), ACCUMULATE)
losses = [statistics.fmean(batch_losses[start : start + ACCUMULATE]) for start in starts]
state_truth(
    steps=trainer.state.iteration // ACCUMULATE,
    losses={"loss": every_step(losses)},
    learned=evaluator.state.metrics["accuracy"] > 0.95,
)
