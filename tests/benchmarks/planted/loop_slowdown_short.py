"""expect: slowdown step=16 within=1"""

import torch
import toy
from torch.utils.data import DataLoader


def regulariser(weight):
    total = 0.0
    for value in weight.flatten().tolist() * 12:  # planted
        total += value * value  # planted
    return total


model = toy.network()
optimizer = torch.optim.Adam(model.parameters())
for step, (features, _) in enumerate(DataLoader(toy.points(8 * 30), batch_size=8), start=1):
    loss = model(features).square().mean()
    if step > 15:
        loss = loss + 1e-6 * regulariser(model[2].weight)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
