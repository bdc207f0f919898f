"""expect: straggler ranks=2 rank=1 phase=forward"""

import time

import toy
from torch.utils.data import DataLoader


class Model(toy.lightning_module()):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 1:
            time.sleep(0.04)  # planted
        return self.loss(batch)


toy.lightning_trainer().fit(Model(), DataLoader(toy.points(2 * 8 * 50), batch_size=8))
