"""The model and the data of the jobs that are large only in how often they begin something."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH_SIZE = 16


def network():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))


def points(batches):
    rows = torch.randn(batches * BATCH_SIZE, 32)
    return TensorDataset(rows, rows.mean(1, keepdim=True))


def loader(batches, shuffle=False):
    return DataLoader(points(batches), BATCH_SIZE, shuffle=shuffle)


def loss_of(model, batch):
    rows, targets = batch
    return nn.functional.mse_loss(model(rows), targets)


def take_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = loss_of(model, batch)
    loss.backward()
    optimizer.step()


def validate(model, batches):
    model.eval()
    total = 0.0
    with torch.no_grad():
        for batch in batches:
            total += loss_of(model, batch).item()
    model.train()
    return total / len(batches)
