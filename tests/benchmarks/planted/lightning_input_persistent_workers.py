"""expect: input_bound"""

import zlib

import torch
import toy
from torch.utils.data import DataLoader, default_collate

BLOB = torch.randint(16, (500_000,), dtype=torch.uint8).numpy().tobytes()


def collate(rows):
    batch = default_collate(rows)
    zlib.compress(BLOB, 9)  # planted
    return batch


loader = DataLoader(toy.points(8 * 20), batch_size=8, num_workers=2, persistent_workers=True, collate_fn=collate)
toy.lightning_trainer(max_epochs=4).fit(toy.lightning_module()(), loader)
