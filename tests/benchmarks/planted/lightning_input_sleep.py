"""expect: input_bound"""

import time

import torch
import toy
from torch.utils.data import DataLoader, Dataset


class Remote(Dataset):
    def __len__(self):
        return 8 * 50

    def __getitem__(self, index):
        features = torch.randn(64)
        time.sleep(0.003)  # planted
        return features, features[:1]


toy.lightning_trainer().fit(toy.lightning_module()(), DataLoader(Remote(), batch_size=8))
