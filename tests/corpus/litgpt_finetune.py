"""LitGPT: its command for full fine-tuning, on Fabric, with accumulation, validation and a DataLoader worker."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import json
import sys
from pathlib import Path

import pandas as pd
import torch
from litgpt import GPT, Config
from litgpt.__main__ import main
from litgpt.utils import save_config

from corpus.support.text import WORDS, make_tokenizer, sums
from corpus.support.truth import every_step, state_truth

BATCH_SIZE = 64
ACCUMULATE = 2

torch.manual_seed(0)
base = Path("base").resolve()  # LitGPT would look for a relative path on a model hub, if it missed a file
base.mkdir()
config = Config(name="sums", block_size=64, vocab_size=len(WORDS), padding_multiple=8, n_layer=2, n_head=4, n_embd=64)
save_config(config, base)
torch.save(GPT(config).state_dict(), base / "lit_model.pth")
make_tokenizer().save_pretrained(base)
examples = [{"instruction": row["question"], "output": row["answer"]} for row in sums(8192 + 256)]
Path("sums").mkdir()
Path("sums/train.json").write_text(json.dumps(examples[:8192]))
Path("sums/val.json").write_text(json.dumps(examples[8192:]))

# LitGPT saves its settings by parsing the command line again.
sys.argv = [
    "litgpt",
    "finetune_full",
    str(base),
    "--out_dir=tuned",
    "--precision=32-true",
    "--data=JSON",
    "--data.json_path=sums",
    "--data.mask_prompt=true",
    "--data.num_workers=1",
    "--train.epochs=2",
    f"--train.global_batch_size={BATCH_SIZE}",
    f"--train.micro_batch_size={BATCH_SIZE // ACCUMULATE}",
    "--train.lr_warmup_steps=20",
    "--eval.interval=100",
    "--eval.max_new_tokens=6",
]
main()

log = pd.read_csv(next(Path("tuned/logs").rglob("metrics.csv")))
# There is a row for each batch. That of a step's last batch has the mean loss of the step.
losses = log[log["iter"] % ACCUMULATE == 0]["loss"].tolist()
state_truth(
    steps=len(losses),
    losses={"loss": every_step(losses)},
    learned=log["val_loss"].dropna().iloc[-1] < losses[0] / 2,
)
