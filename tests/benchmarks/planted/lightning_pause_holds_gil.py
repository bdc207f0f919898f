"""expect: slow_step step=40"""

import re

import lightning
import toy
from torch.utils.data import DataLoader


class Filter(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 40:
            re.match(r"(a+)+$", "a" * 24 + "b")  # planted


trainer = toy.lightning_trainer(callbacks=[Filter()])
trainer.fit(toy.lightning_module()(), DataLoader(toy.points(8 * 100), batch_size=8))
