"""expect: slow_step ranks=2 rank=1 step=26"""

import time

import toy
from torch.utils.data import DataLoader


class Model(toy.lightning_module()):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 1 and batch_idx == 25:
            time.sleep(1.5)  # planted
        return self.loss(batch)


toy.lightning_trainer().fit(Model(), DataLoader(toy.points(2 * 8 * 60), batch_size=8))
