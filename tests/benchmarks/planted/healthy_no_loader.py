"""expect: nothing"""

import torch
import toy


def batches():
    for _ in range(150):
        yield torch.randn(64, 64), torch.randn(64, 1)


model = toy.network(1000)
optimizer = torch.optim.Adam(model.parameters())
for features, target in batches():
    torch.nn.functional.mse_loss(model(features), target).backward()
    optimizer.step()
    optimizer.zero_grad()
