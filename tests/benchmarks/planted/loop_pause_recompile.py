"""expect: slow_step step=40 says=recompilation"""

import torch
import toy
from torch.utils.data import DataLoader

network = torch.nn.Sequential(toy.network(64), *(torch.nn.Linear(1, 1) for _ in range(20)))
model = torch.compile(network, backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, (features, _) in enumerate(DataLoader(toy.points(8 * 70), batch_size=8), start=1):
    features = features[:5] if step == 40 else features
    output = model(features)  # planted
    output.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
