"""expect: memory_leak"""

import torch
import toy
from torch.utils.data import DataLoader

model = toy.network()
optimizer = torch.optim.Adam(model.parameters())
activity = 0
for features, target in DataLoader(toy.points(512 * 120), batch_size=512):
    torch.nn.functional.mse_loss(model(features), target).backward()
    optimizer.step()
    optimizer.zero_grad()
    activity = activity + model(features).abs().mean()  # planted
