"""TRL and PEFT: preference tuning of LoRA adapters, with the frozen model as the reference."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import DPOConfig, DPOTrainer

from corpus.support.text import logged_losses, make_llama, make_tokenizer, sums
from corpus.support.truth import means_up_to, state_truth

set_seed(0)
preferences = [{"prompt": row["question"], "chosen": row["answer"], "rejected": row["evasion"]} for row in sums(1024)]
config = DPOConfig(
    output_dir="dpo",
    num_train_epochs=3,
    per_device_train_batch_size=16,
    learning_rate=1e-3,
    logging_steps=8,
    save_strategy="no",
    use_cpu=True,
    bf16=False,
    report_to="none",
)
trainer = DPOTrainer(
    model=make_llama(),
    args=config,
    train_dataset=Dataset.from_list(preferences),
    processing_class=make_tokenizer(),
    peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()

losses = logged_losses(trainer)
steps = trainer.state.global_step
state_truth(steps=steps, losses={"loss": means_up_to(losses)}, learned=losses[steps] < 0.5)
