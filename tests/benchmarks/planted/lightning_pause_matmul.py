"""expect: slow_step step=45"""

import torch
import toy
from torch.utils.data import DataLoader


class Model(toy.lightning_module()):
    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 44:
            rows = torch.ones(3000, 3000, dtype=torch.float64)
            torch.einsum("ij,jk->ik", rows, rows)  # planted


trainer = toy.lightning_trainer(accumulate_grad_batches=2)
trainer.fit(Model(), DataLoader(toy.points(8 * 160), batch_size=8))
