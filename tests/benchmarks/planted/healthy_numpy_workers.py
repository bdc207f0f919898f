"""expect: nothing"""

import numpy
import torch
import toy
from torch.utils.data import DataLoader, Dataset


class Captions(Dataset):
    def __init__(self):
        self.texts = numpy.full((250_000, 800), 48, dtype=numpy.uint8)

    def __len__(self):
        return len(self.texts) // 250

    def __getitem__(self, index):
        length = self.texts[index * 250 : (index + 1) * 250].sum()
        return torch.full((64,), length / 1e7)


model = toy.network(1024)
optimizer = torch.optim.Adam(model.parameters())
for batch in DataLoader(Captions(), batch_size=5, num_workers=2):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
