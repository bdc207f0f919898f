"""Prints how many pages a forked DataLoader worker has touched by its first batch: the least of five."""

import resource

import torch
from torch.utils.data import DataLoader


def pages_touched(_):
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(range(4), num_workers=1, collate_fn=pages_touched, multiprocessing_context="fork")
at_first_batch = []
for _ in range(5):
    counts = []
    for count in loader:
        counts.append(count)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    at_first_batch.append(counts[0])
print(min(at_first_batch))
