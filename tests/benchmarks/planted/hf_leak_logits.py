"""expect: memory_leak"""

import toy
from transformers import Trainer

predictions = []


class Remembering(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
        predictions.append(outputs.logits.detach().double().repeat(8, 1, 1))  # planted
        return loss


Remembering(toy.gpt(), toy.hf_arguments(), train_dataset=toy.sentences(4 * 45)).train()
