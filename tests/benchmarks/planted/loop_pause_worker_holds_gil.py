"""expect: slow_step step=41 within=1"""

import ctypes

import torch
import toy
from torch.utils.data import DataLoader, Dataset

decoder = ctypes.PyDLL(None)


class Videos(Dataset):
    def __len__(self):
        return 4 * 70

    def __getitem__(self, index):
        if index == 4 * 40:
            decoder.usleep(1_000_000)  # planted
        return torch.randn(64)


model = toy.network()
optimizer = torch.optim.Adam(model.parameters())
for batch in DataLoader(Videos(), batch_size=4, num_workers=1):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
