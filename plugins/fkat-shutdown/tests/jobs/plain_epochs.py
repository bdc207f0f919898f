"""Saves inside its training loop. It gets SIGTERM in the first epoch, at the stage and batch in its arguments."""

import signal
import sys

import fkat_core


def maybe_preempt(epoch, stage, batch):
    if [str(epoch), stage, str(batch)] == ["1", *sys.argv[1:]]:
        signal.raise_signal(signal.SIGTERM)


with fkat_core.Run() as run:
    for epoch in (1, 2, 3):
        for batch in run.steps(range(1, 6)):
            maybe_preempt(epoch, "train", batch)
            if run.should_stop:
                print(f"saving at {epoch}.{batch}")
                break
        for batch in run.steps(range(1, 4), "validation"):
            maybe_preempt(epoch, "validation", batch)
