"""expect: nothing"""

import torch
import toy
from torch.utils.data import DataLoader

model = toy.network(1500)
optimizer = torch.optim.Adam(model.parameters())
held_out = torch.randn(10_000, 64)
for step, (features, target) in enumerate(DataLoader(toy.points(8 * 100), batch_size=8), start=1):
    torch.nn.functional.mse_loss(model(features), target).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 30 == 0:
        model.eval()
        with torch.no_grad():
            print(model(held_out).mean())
        model.train()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
