"""expect: nothing"""

import subprocess
import sys

import toy
from torch.utils.data import DataLoader

BURN = "import time\nend = time.time() + 4\nwhile time.time() < end: pass"
neighbours = []


class Model(toy.lightning_module(512)):
    def on_validation_end(self):
        if self.global_step == 100:
            neighbours.extend(subprocess.Popen([sys.executable, "-I", "-c", BURN]) for _ in range(5))


trainer = toy.lightning_trainer(max_epochs=2)
trainer.fit(Model(), DataLoader(toy.points(64 * 100), 64), DataLoader(toy.points(8), 8))
for neighbour in neighbours:
    neighbour.kill()
    neighbour.wait()
