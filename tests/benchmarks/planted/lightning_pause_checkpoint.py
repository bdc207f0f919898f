"""expect: slow_step step=60 says=checkpoint"""

import time

import toy
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


class Model(toy.lightning_module()):
    def on_save_checkpoint(self, checkpoint):
        if self.global_step == 60:
            time.sleep(1.5)  # planted


saving = ModelCheckpoint(every_n_train_steps=20)
trainer = toy.lightning_trainer(enable_checkpointing=True, callbacks=[saving])
trainer.fit(Model(), DataLoader(toy.points(8 * 100), batch_size=8))
