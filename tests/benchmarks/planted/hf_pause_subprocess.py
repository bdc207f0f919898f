"""expect: slow_step step=22"""

import subprocess

import toy
from transformers import Trainer


class Uploading(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        if self.state.global_step == 21:
            subprocess.run(["sleep", "0.9"], check=True)  # planted
        return super().compute_loss(model, inputs, *args, **kwargs)


Uploading(toy.gpt(), toy.hf_arguments(), train_dataset=toy.sentences(4 * 30)).train()
