"""A plain loop, to which its argument adds one habit."""

import contextlib
import io
import select
import sys
import threading
import time

import torch

from fkat_loop._attach import attach

attach()
HABIT = sys.argv[1]
STEPS = 60


def validate(row):
    time.sleep(0.03)  # checking a row


def report(loss):
    time.sleep(0.03)  # reporting


def spin():
    while True:
        sum(range(1000))  # spinning


def give_up_the_gil(*_):
    """As each operation of a large model does, for long enough that another thread takes it."""
    for _ in range(6):
        select.select([], [], [], 0.001)


class SlowDisk(io.BytesIO):
    def write(self, data):
        time.sleep(0.003)  # writing the cache
        return len(data)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        row = torch.ones(4)
        if HABIT == "validate":
            validate(row)
        if HABIT == "cache":
            torch.save(row, SlowDisk())
        return row


class World:
    def reset(self):
        return torch.ones(4)

    def step(self, action):
        time.sleep(0.01)
        return torch.ones(4)


@contextlib.contextmanager
def evaluating():
    model.eval()
    with torch.no_grad():
        yield
    model.train()


def closure():
    time.sleep(0.05)
    return model(torch.ones(4)).sum()


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
if HABIT == "thread":
    model.register_forward_hook(give_up_the_gil)
    threading.Thread(target=spin, name="spinner", daemon=True).start()
for step, batch in enumerate(torch.utils.data.DataLoader(Rows()), 1):
    optimizer.zero_grad()
    loss = model(batch).sum()
    loss.backward()
    optimizer.step()
    if HABIT == "report":
        report(loss)
    if HABIT == "rollout" and step % 10 == 0:
        with evaluating():
            for _ in range(30):
                World().step(model(batch))
    if HABIT == "eval" and step % 10 == 0:
        with evaluating():
            time.sleep(0.3)
            model(batch)
    if HABIT == "clock":
        time.sleep(0.02)
        if step == 30:
            time.time = lambda real=time.time: real() + 3600
    if HABIT == "search" and step == 40:
        search = torch.optim.LBFGS(model.parameters(), max_iter=30, tolerance_grad=-1, tolerance_change=-1)
        search.step(closure)
