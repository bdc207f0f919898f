"""A model of 20,000 parameter tensors."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BLOCKS = 100
LAYERS = 100  # each with a weight and a bias
STEPS = 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(LAYERS))

    def forward(self, rows):
        return rows + sum(layer(rows) for layer in self.layers) / LAYERS


model = nn.Sequential(*(Block() for _ in range(BLOCKS)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
points = torch.randn(16 * STEPS, 8)
for rows, targets in DataLoader(TensorDataset(points, points.flip(1)), batch_size=16, shuffle=True):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(rows), targets)
    loss.backward()
    optimizer.step()
