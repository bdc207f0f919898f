"""Sentence Transformers: a contrastive loss with cached gradients, which runs the model again inside backward."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from transformers import BertConfig, BertModel, set_seed

from corpus.support.text import WORDS, logged_losses, make_tokenizer, sums
from corpus.support.truth import means_up_to, state_truth

set_seed(0)
config = BertConfig(
    vocab_size=len(WORDS),
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=32,
)
BertModel(config).save_pretrained("base")
make_tokenizer().save_pretrained("base")
model = SentenceTransformer("./base", device="cpu", local_files_only=True)

pairs = Dataset.from_list([{"anchor": row["question"], "positive": row["answer"]} for row in sums(2048)])
arguments = SentenceTransformerTrainingArguments(
    output_dir="embeddings",
    num_train_epochs=4,
    per_device_train_batch_size=64,
    learning_rate=1e-3,
    logging_steps=8,
    save_strategy="no",
    use_cpu=True,
    report_to="none",
)
loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=32)
trainer = SentenceTransformerTrainer(model=model, args=arguments, train_dataset=pairs, loss=loss)
trainer.train()

losses = logged_losses(trainer)
steps = trainer.state.global_step
state_truth(steps=steps, losses={"loss": means_up_to(losses)}, learned=losses[steps] < losses[min(losses)] / 2)
