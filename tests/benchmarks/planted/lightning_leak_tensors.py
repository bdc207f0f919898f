"""expect: memory_leak"""

import torch
import toy
from torch.utils.data import DataLoader

history = []


class Model(toy.lightning_module(512)):
    def training_step(self, batch, batch_idx):
        history.append(torch.ones(1_000_000))  # planted
        return self.loss(batch)


toy.lightning_trainer().fit(Model(), DataLoader(toy.points(8 * 60), batch_size=8))
