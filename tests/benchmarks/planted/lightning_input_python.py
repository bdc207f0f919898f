"""expect: input_bound"""

import torch
import toy
from torch.utils.data import DataLoader, Dataset


class Hashed(Dataset):
    def __init__(self):
        self.rows = torch.randn(16 * 80, 64)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        checksum = sum(i * i % 7 for i in range(15_000))  # planted
        row = self.rows[index] * (checksum > 0)
        return row, row[:1]


toy.lightning_trainer().fit(toy.lightning_module()(), DataLoader(Hashed(), batch_size=16))
