"""expect: input_bound"""

import math

import torch
import toy
from torch.utils.data import DataLoader, Dataset


class Counting(Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        math.factorial(40_000)  # planted
        return torch.randn(8, 64)


model = toy.network()
optimizer = torch.optim.Adam(model.parameters())
for batch in DataLoader(Counting(), num_workers=1):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
