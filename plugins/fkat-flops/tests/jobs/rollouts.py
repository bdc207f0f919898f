"""Acts in eval mode with no batches, between updates."""

import torch

model = torch.nn.Linear(16, 32)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(5):
    model.train()
    for _ in range(4):
        model(torch.ones(4, 16)).sum().backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        for _ in range(100):
            model(torch.ones(1, 16))
