"""expect: nothing"""

import torch
import toy
from torch.utils.data import DataLoader

model = torch.nn.Linear(64, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = DataLoader(toy.points(128 * 300), batch_size=128, shuffle=True)
for _ in range(4):
    for features, target in data:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(features), target).backward()
        optimizer.step()
