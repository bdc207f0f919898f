"""expect: input_bound"""

import time

import torch
import toy
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __iter__(self):
        for _ in range(4 * 60):
            row = torch.randn(64)
            time.sleep(0.008)  # planted
            yield row


if __name__ == "__main__":
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(Stream(), batch_size=4, num_workers=1, multiprocessing_context="spawn"):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
