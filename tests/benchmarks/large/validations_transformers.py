"""The Hugging Face Trainer evaluates after each of 600 steps."""

import small
from torch import nn
from transformers import Trainer, TrainingArguments


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = small.network()

    def forward(self, rows, labels):
        return {"loss": small.loss_of(self.network, (rows, labels))}


def records(batches):
    return [{"rows": rows, "labels": labels} for rows, labels in small.points(batches)]


arguments = TrainingArguments(
    "output",
    use_cpu=True,
    num_train_epochs=1,
    learning_rate=1e-3,
    per_device_train_batch_size=small.BATCH_SIZE,
    per_device_eval_batch_size=small.BATCH_SIZE,
    eval_strategy="steps",
    eval_steps=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
Trainer(Regressor(), arguments, train_dataset=records(600), eval_dataset=records(2)).train()
