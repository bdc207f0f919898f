"""What a generated job trains, and how."""

import operator

import torch
from torch import nn
from torch.utils.data import DataLoader

from differential.training import BATCH_SIZE, Samples

DIGESTED_VALUES = 100_000  # of each parameter: reading all of a huge one would take longer than the training


class Plan:
    """An ordinary training. Each generator replaces some of these attributes, and says so with `describe`."""

    def __init__(self, training, random):
        self.bridge = training.bridge
        self.random = random  # its own stream, apart from those that the training draws from
        self.steps = training.steps
        self.epochs = 1
        self.validates = False  # after each epoch
        self.heap = None

        self.extras = {}  # values that travel in each batch, and that the model does not use
        self.pack = dict  # from a dict of values to a batch
        self.read = operator.getitem  # from a batch and a name to that value
        self.make_loader = lambda samples, collate: DataLoader(Samples(samples), BATCH_SIZE, collate_fn=collate)

        self.layers = training.net
        self.side_branch = None  # a module whose output is added to the loss
        self.subclass_model = lambda base: base
        self.optimizer_class = torch.optim.AdamW
        self.backward = lambda loss: loss.backward()

    def describe(self, text):
        print(text, flush=True)

    def some_of(self, choices, least=1):
        return self.random.sample(list(choices), self.random.randint(least, len(choices)))

    def chance(self, probability):
        return self.random.random() < probability

    def loader(self):
        return self.make_loader(self.steps // self.epochs * BATCH_SIZE, self.collate)

    def validation_loader(self):
        return self.make_loader(2 * BATCH_SIZE, self.collate) if self.validates else None

    def collate(self, rows):
        return self.pack(self.extras | torch.utils.data.default_collate(rows))

    def parts(self):
        return nn.ModuleList(part for part in (self.layers, self.side_branch) if part is not None)

    def optimizer(self):
        return self.optimizer_class(self.parts().parameters(), lr=0.01)

    def loss(self, batch):
        loss = nn.functional.mse_loss(self.layers(self.read(batch, "x")), self.read(batch, "labels"))
        return loss if self.side_branch is None else loss + self.side_branch()

    def weights(self):
        return torch.cat([parameter.detach().flatten()[:DIGESTED_VALUES] for parameter in self.parts().parameters()])
