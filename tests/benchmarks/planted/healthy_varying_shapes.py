"""expect: nothing"""

import random

import torch
from torch.utils.data import DataLoader

random.seed(1)
lengths = [min(int(random.lognormvariate(3.5, 0.9)) + 4, 400) for _ in range(120)]
model = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
optimizer = torch.optim.AdamW(model.parameters())
for batch in DataLoader(lengths, collate_fn=lambda lengths: torch.zeros(8, lengths[0], 128)):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
