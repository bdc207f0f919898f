"""TRL: supervised fine-tuning with accumulation, evaluation and checkpoints. It runs for minutes."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

from corpus.support.text import logged_losses, make_llama, make_tokenizer, sums
from corpus.support.truth import length, means_up_to, state_truth


def make_dataset(count, seed):
    return Dataset.from_list([{"prompt": row["question"], "completion": row["answer"]} for row in sums(count, seed)])


set_seed(0)
config = SFTConfig(
    output_dir="sft",
    max_steps=length(full=3000, short=200),
    per_device_train_batch_size=16,
    per_device_eval_batch_size=64,
    gradient_accumulation_steps=4,
    learning_rate=2e-3,
    warmup_steps=20,
    logging_steps=10,
    eval_strategy="steps",
    eval_steps=100,
    save_steps=500,
    save_total_limit=1,
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    report_to="none",
)
trainer = SFTTrainer(
    model=make_llama(),
    args=config,
    train_dataset=make_dataset(2048, seed=0),
    eval_dataset=make_dataset(128, seed=1),
    processing_class=make_tokenizer(),
)
trainer.train()

state_truth(
    steps=trainer.state.global_step,
    losses={"loss": means_up_to(logged_losses(trainer))},
    learned=trainer.evaluate()["eval_loss"] < 0.7,
)
