"""Lightning validates after each of 1,000 steps."""

import small
import small_lightning

trainer = small_lightning.trainer(val_check_interval=1)
trainer.fit(small_lightning.Regressor(1e-3), small.loader(1000, shuffle=True), small.loader(2))
