"""expect: input_bound"""

import time

import torch
import toy


def get_batch():
    time.sleep(0.025)  # planted
    return torch.randn(8, 64), torch.randn(8, 1)


model = toy.network()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(100):
    features, target = get_batch()
    torch.nn.functional.mse_loss(model(features), target).backward()
    optimizer.step()
    optimizer.zero_grad()
