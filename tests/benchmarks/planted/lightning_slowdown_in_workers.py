"""expect: slowdown step=61 within=3 phase=input"""

import time

import torch
import toy
from torch.utils.data import DataLoader, Dataset


class Tiered(Dataset):
    def __len__(self):
        return 4 * 110

    def __getitem__(self, index):
        if index >= 4 * 60:
            time.sleep(0.03)  # planted
        return torch.ones(64), torch.ones(1)


toy.lightning_trainer().fit(toy.lightning_module()(), DataLoader(Tiered(), batch_size=4, num_workers=2))
