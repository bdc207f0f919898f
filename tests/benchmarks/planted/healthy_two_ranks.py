"""expect: nothing ranks=2"""

import toy
from torch.utils.data import DataLoader

trainer = toy.lightning_trainer(max_epochs=2, enable_checkpointing=True)
trainer.fit(toy.lightning_module(512)(), DataLoader(toy.points(64 * 100), 64), DataLoader(toy.points(640), 64))
