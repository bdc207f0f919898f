"""expect: slow_step step=51"""

import time

import torch
import toy
from torch.utils.data import DataLoader, Dataset


class Shards(Dataset):
    def __len__(self):
        return 8 * 100

    def __getitem__(self, index):
        if index == 8 * 50:
            time.sleep(1.2)  # planted
        return torch.randn(64)


model = toy.network()
optimizer = torch.optim.Adam(model.parameters())
for batch in DataLoader(Shards(), batch_size=8, num_workers=2):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
