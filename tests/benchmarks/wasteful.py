"""One small training job with a setting for each kind of waste, given as `name=number` arguments."""

import contextlib
import gc
import os
import sys
import time

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset

given = {name: float(value) for name, value in (argument.split("=") for argument in sys.argv[1:])}


def setting(name, default=0):
    return int(given.get(name, default))


class Sentences(Dataset):
    def __len__(self):
        return 8 * setting("epoch", setting("steps")) * setting("accumulate", 1)

    def __getitem__(self, index):
        time.sleep(given.get("read", 0))
        until = time.thread_time() + given.get("decode", 0)
        while time.thread_time() < until:
            pass
        return torch.randint(256, (96,))


def open_shards(_):
    time.sleep(given.get("open", 0))


def length_at(step):
    if setting("uneven"):  # 1 gives the ranks long batches in turn, and 2 together
        return 96 if step % 2 == (rank if setting("uneven") == 1 else 0) else 8
    return setting("length", 24)


rank = int(os.environ.get("RANK", 0))
torch.set_num_threads(setting("threads", 1))
torch.autograd.set_detect_anomaly(bool(setting("anomaly")))
layers = [nn.TransformerEncoderLayer(64, 4, setting("width", 128), batch_first=True) for _ in range(3)]
model = nn.Sequential(nn.Embedding(256, 64), *layers, nn.Linear(64, 256))
if "RANK" in os.environ:
    distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
workers = {"num_workers": setting("workers"), "persistent_workers": bool(setting("persistent"))}
loader = DataLoader(Sentences(), batch_size=8, worker_init_fn=open_shards, **workers)
statistics, table = torch.zeros(setting("reduced", 1)), torch.zeros(setting("saved", 1))
step, accumulate, began = 0, setting("accumulate", 1), time.perf_counter()
while step < setting("steps"):
    for index, batch in enumerate(loader, 1):
        tokens, is_last = batch[:, : length_at(step)], index % accumulate == 0
        with model.no_sync() if setting("no_sync") and not is_last else contextlib.nullcontext():
            time.sleep(given.get("late", 0) * rank)
            nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        if not is_last:
            continue
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % setting("validate", 10**9) == 0:
            model.eval()
            with torch.no_grad():
                for held_out in DataLoader([batch] * 20, batch_size=None):
                    nn.functional.cross_entropy(model(held_out).flatten(0, 1), held_out.flatten())
            model.train()
        if step % setting("save", 10**9) == 0:
            torch.save([model.state_dict(), table], "last.pt")
        if step % setting("reduce", 10**9) == 0:
            distributed.all_reduce(statistics)
        if setting("collect"):
            gc.collect()
print(f"RESULT seconds={time.perf_counter() - began}")
if "RANK" in os.environ:
    distributed.destroy_process_group()
