"""TRL: GRPO rewards a model for answering in numbers, so that each step generates before it learns."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer

from corpus.support.text import logged_losses, make_llama, make_tokenizer, sums
from corpus.support.truth import means_up_to, state_truth

ANSWER_WORDS = 12


def small_numbers(completions, **_):
    """The share of an answer that is numbers under ten."""
    return [sum(word.isdigit() and int(word) < 10 for word in text.split()) / ANSWER_WORDS for text in completions]


set_seed(0)
config = GRPOConfig(
    output_dir="grpo",
    max_steps=100,
    per_device_train_batch_size=32,
    num_generations=8,
    max_completion_length=ANSWER_WORDS,
    learning_rate=1e-3,
    logging_steps=5,
    save_strategy="no",
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    report_to="none",
)
trainer = GRPOTrainer(
    model=make_llama(),
    reward_funcs=small_numbers,
    args=config,
    train_dataset=Dataset.from_list([{"prompt": row["question"]} for row in sums(512)]),
    processing_class=make_tokenizer(),
)
trainer.train()

rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
state_truth(
    steps=trainer.state.global_step,
    losses={"loss": means_up_to(logged_losses(trainer))},
    learned=rewards[-1] > 2 * rewards[0],
)
