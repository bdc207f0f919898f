"""expect: straggler ranks=3 rank=2 phase=input"""

import time

import torch
import toy
from torch import distributed
from torch.utils.data import DataLoader, Dataset


class Disk(Dataset):
    def __len__(self):
        return 4 * 50

    def __getitem__(self, index):
        time.sleep(0.012 if distributed.get_rank() == 2 else 0)  # planted
        return torch.randn(64)


distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(toy.network())
optimizer = torch.optim.Adam(model.parameters())
for batch in DataLoader(Disk(), batch_size=4):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
distributed.destroy_process_group()
