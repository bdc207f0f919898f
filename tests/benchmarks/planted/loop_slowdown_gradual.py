"""expect: slowdown"""

import torch
import toy
from torch.utils.data import DataLoader

model = toy.network()
optimizer = torch.optim.Adam(model.parameters())
seen = []
for features, target in DataLoader(toy.points(8 * 200), batch_size=8):
    loss = torch.nn.functional.mse_loss(model(features), target)
    seen.extend(features.flatten().tolist())
    median = sorted(seen)[len(seen) // 2]  # planted
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
