"""A made-up language of sums, with its tokenizer and a tiny model for it."""

import random

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

NUMBERS = [str(number) for number in range(40)]
WORDS = ["<pad>", "<unk>", "<eos>", "what", "is", "plus", "makes", "?", ".", *NUMBERS]


def sums(count, seed=0):
    """Each is a question, its answer, and an answer that is of no use."""
    chooser = random.Random(seed)
    rows = []
    for _ in range(count):
        left = chooser.randrange(20)
        right = chooser.randrange(20)
        question = f"what is {left} plus {right} ?"
        answer = f" {left} plus {right} makes {left + right} ."
        rows.append({"question": question, "answer": answer, "evasion": f" what is {right} ?"})
    return rows


def make_tokenizer():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", eos_token="<eos>")


def make_llama():
    config = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=64,
        pad_token_id=WORDS.index("<pad>"),
        eos_token_id=WORDS.index("<eos>"),
        bos_token_id=None,
    )
    return LlamaForCausalLM(config)


def logged_losses(trainer):
    """What a Hugging Face Trainer has printed as `loss`, by step."""
    return {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}
