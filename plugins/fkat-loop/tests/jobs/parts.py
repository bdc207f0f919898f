"""What the jobs in this folder share. Each is a function that says what is true of it, as a user would print it."""

import collections
import json
import statistics
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fkat_loop._attach import attach

truth = {"curves": collections.defaultdict(dict), "steps": 0, "validation": 0, "predict": 0}


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05)


def loader(rows, batch_size=4):
    return DataLoader(TensorDataset(torch.randn(rows, 8), torch.randint(3, (rows,))), batch_size)


def batch(rows=4):
    return torch.randn(rows, 8), torch.randint(3, (rows,))


def loss_on(model, data, **options):
    return nn.functional.cross_entropy(model(data[0]), data[1], **options)


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def step_done(**losses):
    """A list stands for its mean."""
    truth["steps"] += 1
    note(**losses)


def note(**values):
    for name, value in values.items():
        numbers = value if isinstance(value, list) else [value]
        mean = statistics.fmean(torch.as_tensor(number).item() for number in numbers)
        truth["curves"][name][truth["steps"]] = mean


def train_on(model, optimizer, batches):
    for data in batches:
        loss = loss_on(model, data)
        loss.backward()
        update(optimizer)
        step_done(loss=loss)


def main(jobs):
    """Run the job that the first argument names, with the others."""
    attach()
    torch.manual_seed(0)
    jobs[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(truth))
