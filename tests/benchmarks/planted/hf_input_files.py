"""expect: input_bound"""

import json
from pathlib import Path

import torch
import toy
from transformers import Trainer

Path("corpus.json").write_text(json.dumps([[(row + i) % 256 for i in range(32)] for row in range(3000)]))


class Corpus(torch.utils.data.Dataset):
    def __len__(self):
        return 4 * 40

    def __getitem__(self, index):
        rows = json.loads(Path("corpus.json").read_text())  # planted
        ids = torch.tensor(rows[index])
        return {"input_ids": ids, "labels": ids}


Trainer(toy.gpt(), toy.hf_arguments(), train_dataset=Corpus()).train()
