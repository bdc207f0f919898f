"""A search of 200 short trials, each with a new model and a new Lightning Trainer."""

import small
import small_lightning
import torch

training = small.loader(10, shuffle=True)
validation = small.loader(2)
for rate in torch.logspace(-4, -2, 200).tolist():
    trainer = small_lightning.trainer()
    trainer.fit(small_lightning.Regressor(rate), training, validation)
    print(rate, trainer.callback_metrics["val_loss"].item())
