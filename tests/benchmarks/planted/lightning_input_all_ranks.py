"""expect: input_bound ranks=2"""

import ctypes

import toy
from torch.utils.data import DataLoader, default_collate

decoder = ctypes.PyDLL(None)


def collate(rows):
    decoder.usleep(45_000)  # planted
    return default_collate(rows)


toy.lightning_trainer().fit(toy.lightning_module()(), DataLoader(toy.points(2 * 8 * 40), 8, collate_fn=collate))
