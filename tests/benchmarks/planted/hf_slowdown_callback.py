"""expect: slowdown step=41 within=3"""

import hashlib

import toy
from transformers import Trainer, TrainerCallback


class Audit(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step >= 40:
            hashlib.pbkdf2_hmac("sha256", b"weights", b"salt", 150_000)  # planted


Trainer(toy.gpt(), toy.hf_arguments(), train_dataset=toy.sentences(4 * 80), callbacks=[Audit()]).train()
