"""How a program says what really happened, in a `truth.json` in its working folder.

A **step** is one turn of the training loop that updates the weights, as the user would count it:

- Batches whose gradients are accumulated make one step.
- Optimizers that take turns on a batch, as in a GAN, make one step.
- What an optimizer does inside one call, as L-BFGS does, makes one step.

Steps are numbered from 1. A step's loss is the one that its update was computed from. Where a step computes several,
as under L-BFGS, it is the one that the library prints.
"""

import json
import os
from pathlib import Path


def length(*, full, short):
    """How long a program of minutes trains. `CORPUS_SHORT=1` shortens it."""
    return short if os.environ.get("CORPUS_SHORT") == "1" else full


def at_steps(losses):
    """For a library that reports the loss of some steps, as a mapping from the step."""
    return [{"first": int(step), "last": int(step), "mean": float(loss)} for step, loss in losses.items()]


def every_step(losses):
    """For a library that reports the loss of each step."""
    return at_steps(dict(enumerate(losses, start=1)))


def means_up_to(losses):
    """For a library that reports the mean since its last report, as a mapping from the step of each report."""
    reports = []
    first = 1
    for last, loss in losses.items():
        reports.append({"first": first, "last": int(last), "mean": float(loss)})
        first = int(last) + 1
    return reports


def epoch_means(losses, steps):
    """For a library that reports the mean of each epoch, where `steps` are shared equally among the epochs."""
    steps_in_epoch = steps // len(losses)
    return means_up_to({epoch * steps_in_epoch: loss for epoch, loss in enumerate(losses, start=1)})


def updates_made_by(optimizer):
    """The count that Adam and its relatives keep, for a library that has none of its own."""
    return max(int(state["step"]) for state in optimizer.state.values())


def state_truth(*, steps, losses, learned):
    """`losses` has each loss that the user would print, by name. `learned` is the program's test of its own result."""
    truth = {"steps": int(steps), "losses": losses, "learned": bool(learned)}
    Path("truth.json").write_text(json.dumps(truth))
    last_losses = ", ".join(f"{name} {reports[-1]['mean']:.4g}" for name, reports in losses.items())
    print(f"{steps} steps, {last_losses}, {'learned' if learned else 'DID NOT LEARN'}")
