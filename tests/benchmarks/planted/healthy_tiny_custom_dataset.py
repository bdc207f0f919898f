"""expect: nothing"""

import torch
import toy
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __len__(self):
        return 64 * 150

    def __getitem__(self, index):
        features = torch.randn(64) * 0.5 + 1
        return features, features.sum(0, keepdim=True)


toy.lightning_trainer(max_epochs=2).fit(toy.lightning_module(8)(), DataLoader(Noisy(), batch_size=64, shuffle=True))
