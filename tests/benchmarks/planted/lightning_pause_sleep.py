"""expect: slow_step step=31"""

import time

import toy
from torch.utils.data import DataLoader


class Model(toy.lightning_module()):
    def training_step(self, batch, batch_idx):
        if batch_idx == 30:
            time.sleep(0.6)  # planted
        return self.loss(batch)


toy.lightning_trainer().fit(Model(), DataLoader(toy.points(8 * 60), batch_size=8))
