"""expect: slow_step step=35 says=garbage"""

import gc

import torch
import toy
from torch.utils.data import DataLoader

gc.disable()
index = [[number] for number in range(6_000_000)]
model = toy.network()
optimizer = torch.optim.Adam(model.parameters())
for step, (features, _) in enumerate(DataLoader(toy.points(8 * 70), batch_size=8), start=1):
    loss = model(features).square().mean()
    if step == 35:
        gc.collect()  # planted
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
