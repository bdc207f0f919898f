"""expect: memory_leak"""

import torch
import toy
from torch.utils.data import DataLoader

model = toy.network(512)
optimizer = torch.optim.Adam(model.parameters())
log = {}
for step, (features, target) in enumerate(DataLoader(toy.points(128 * 250), batch_size=128)):
    loss = torch.nn.functional.mse_loss(model(features), target)
    log[step] = features.tolist()  # planted
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
