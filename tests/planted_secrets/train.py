"""A job that is careless with secrets. Each has the word that the test looks for. It connects to nothing."""

import argparse
import os
import subprocess
import urllib.parse
from pathlib import Path

import storage
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--api-key", default="CANARY-default")
arguments, others = parser.parse_known_args()
AUTH = ("me", "CANARY-pair")
os.environ.setdefault("NEPTUNE_API_TOKEN", "CANARY-set-by-the-script")
token = os.getenv("MY_TOKEN", "CANARY-fallback")

held = [word for word in others if not word.startswith("--")]
held += [os.environ["AWS_SECRET_ACCESS_KEY"], os.environ["NEPTUNE_API_TOKEN"]]
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def step():
    with torch.profiler.record_function(f"fetch {' '.join(held)}"):
        storage.fetch()
    optimizer.zero_grad()
    model(torch.ones(4, 8)).square().mean().backward()
    optimizer.step()


for _ in range(14):
    step()
print(subprocess.check_output(["env"], text=True))
webhook = urllib.parse.urlsplit(Path("webhook.txt").read_text())
raise RuntimeError(f"refused at {webhook.path}: {' '.join(held)}")
