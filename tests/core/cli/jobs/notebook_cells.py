"""A notebook, whose cells begin at `# %%`. The tests run them by name."""

# %% setup
import torch
from torch import nn

import fkat_core

net = nn.Linear(8, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.05)
inputs = torch.randn(48, 8)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, inputs.sum(1, True)), batch_size=8)


def train(batches):
    for x, y in batches:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(net(x), y)
        loss.backward()
        optimizer.step()


# %% train
train(loader)

# %% validate
train(loader)
net.eval()
with torch.no_grad():
    for x, y in torch.utils.data.DataLoader(list(zip(inputs, inputs[:, :1], strict=True)), batch_size=8):
        nn.functional.mse_loss(net(x), y)
net.train()

# %% fail
train((x if index < 3 else None, y) for index, (x, y) in enumerate(loader))

# %% block
with fkat_core.Run() as run:
    train(run.steps(loader))
    run.add_finding(fkat_core.Finding("odd", "It is <odd>."))

# %% open
run = fkat_core.Run(plugins="doctor,loop").__enter__()
train(run.steps(loader))

# %% close
train(run.steps(loader))
run.__exit__(None, None, None)
