"""A billion weights in bfloat16, which take 4 GB with their gradients.

They are embeddings, as a CPU may have no fast way to multiply matrices of that type.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TABLES = 240
ROWS = 65_536
WIDTH = 64
STEPS = 5


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        weights = torch.randn(ROWS, WIDTH, dtype=torch.bfloat16)  # drawing them all would take longer than training
        tables = [nn.Embedding.from_pretrained(weights.clone(), freeze=False) for _ in range(TABLES)]
        self.tables = nn.ModuleList(tables)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, ids):
        embedded = [table(column) for table, column in zip(self.tables, ids.T, strict=True)]
        return self.head(torch.stack(embedded).float().mean(0))


model = Recommender()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
samples = TensorDataset(torch.randint(ROWS, (32 * STEPS, TABLES)), torch.randn(32 * STEPS, 1))
for ids, targets in DataLoader(samples, batch_size=32, shuffle=True):
    optimizer.zero_grad(set_to_none=False)
    loss = nn.functional.mse_loss(model(ids), targets)
    loss.backward()
    optimizer.step()
