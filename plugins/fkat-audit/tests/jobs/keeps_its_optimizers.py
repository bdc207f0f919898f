"""Six healthy trials whose optimizers stay alive, as a trainer's do until a full garbage collection."""

import torch
from parts import as_under_fkat_run

as_under_fkat_run()
optimizers = []
for _ in range(6):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    optimizers.append(optimizer)
    for batch in torch.utils.data.DataLoader(torch.randn(160, 4), batch_size=8):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
