"""expect: slowdown step=51 within=2 phase=forward"""

import time

import toy
from torch.utils.data import DataLoader


class Model(toy.lightning_module()):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if batch_idx >= 50:
            time.sleep(0.025)  # planted
        return loss


toy.lightning_trainer().fit(Model(), DataLoader(toy.points(8 * 100), batch_size=8))
