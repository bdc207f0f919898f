"""expect: nothing ranks=2"""

import random

import torch
import toy
from torch import distributed
from torch.utils.data import DataLoader

distributed.init_process_group("gloo")
random.seed(distributed.get_rank())
model = torch.nn.parallel.DistributedDataParallel(toy.network())
optimizer = torch.optim.AdamW(model.parameters())
counts = [random.randrange(100, 2500) for _ in range(50)]
for step, batch in enumerate(DataLoader(counts, collate_fn=lambda counts: torch.ones(counts[0], 64))):
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0 and distributed.get_rank() == 0:
        torch.save(model.state_dict(), "model.pt")
distributed.destroy_process_group()
