"""A plain loop that validates after each of its 3,000 steps."""

import small
import torch

model = small.network()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
validation = small.loader(2)
for batch in small.loader(3000, shuffle=True):
    small.take_step(model, optimizer, batch)
    print(small.validate(model, validation))
