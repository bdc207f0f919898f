"""expect: non_finite_loss step=23"""

import toy
from torch.utils.data import DataLoader


class Model(toy.lightning_module()):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) / (0.0 if batch_idx == 22 else 1.0)  # planted


toy.lightning_trainer().fit(Model(), DataLoader(toy.points(8 * 40), batch_size=8))
