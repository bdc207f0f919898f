"""expect: nothing"""

import toy
from transformers import Trainer

arguments = toy.hf_arguments(
    eval_strategy="steps", eval_steps=25, save_strategy="steps", save_steps=30, logging_steps=5
)
Trainer(toy.gpt(), arguments, train_dataset=toy.sentences(4 * 100), eval_dataset=toy.sentences(200)).train()
