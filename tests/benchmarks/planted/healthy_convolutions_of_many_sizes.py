"""expect: nothing"""

import random

import torch
from torch import nn
from torch.utils.data import DataLoader

random.seed(2)
sizes = [(random.randrange(24, 72), random.randrange(24, 72)) for _ in range(150)]
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.GELU(), nn.Conv2d(16, 16, 3), nn.AdaptiveAvgPool2d(1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for images in DataLoader(sizes, collate_fn=lambda sizes: torch.rand(8, 3, *sizes[0])):
    model(images).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
