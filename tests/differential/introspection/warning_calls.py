"""Ordinary calls that make torch warn, often in a helper or in C++, where `questions` does not look for warnings."""

import io
import warnings
from pathlib import Path

import torch
from torch import distributed, nn
from torch.utils import data

from differential.introspection.questions import answer


def loss():
    return torch.ones(1, requires_grad=True).sum()


def optimizer():
    return torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1)


def step_with_replaced_method():
    stepped = optimizer()
    scheduler = torch.optim.lr_scheduler.StepLR(stepped, 1)
    stepped.step = lambda: None
    scheduler.step()


class WarningOptimizer(torch.optim.SGD):
    def step(self, closure=None):
        warnings.warn("step", stacklevel=3)  # past torch's own wrapper


def outside_the_group(collective, *arguments):
    collective(*arguments, group=distributed.GroupMember.NON_GROUP_MEMBER)


CALLS = {
    "too many workers": lambda: data.DataLoader([1], num_workers=1000),
    "pinning without a device": lambda: list(data.DataLoader([1], pin_memory=True)),
    "backward with create_graph": lambda: loss().backward(create_graph=True),
    "backward with grad_variables": lambda: torch.autograd.backward(loss(), grad_variables=torch.ones(())),
    "a parameter given twice": lambda: torch.optim.SGD([nn.Parameter(torch.ones(1))] * 2, lr=0.1),
    "a scheduler that steps first": lambda: torch.optim.lr_scheduler.StepLR(optimizer(), 1).step(),
    "a scheduler whose optimizer was patched": step_with_replaced_method,
    "an optimizer of one's own": lambda: WarningOptimizer([nn.Parameter(torch.ones(1))]).step(),
    "a scaler without a device": lambda: torch.amp.GradScaler("cuda"),
    "the old scaler": lambda: torch.cuda.amp.GradScaler(),
    "saving a typed storage": lambda: torch.save(torch.ones(1).storage(), io.BytesIO()),
    "a layer without weights": lambda: nn.Linear(0, 1),
    "dropout in a single layer": lambda: nn.LSTM(1, 1, dropout=0.5),
    "a loss with size_average": lambda: nn.MSELoss(size_average=True),
    "a target that broadcasts": lambda: nn.functional.mse_loss(torch.ones(2, 1), torch.ones(2)),
    "softmax without dim": lambda: nn.Softmax()(torch.ones(2)),
    "clipping no parameters": lambda: nn.utils.clip_grad_norm_(nn.Tanh().parameters(), 1),
    "all_reduce outside the group": lambda: outside_the_group(distributed.all_reduce, torch.ones(1)),
    "barrier outside the group": lambda: outside_the_group(distributed.barrier),
    "the old all_gather": lambda: outside_the_group(distributed._all_gather_base, torch.ones(1), torch.ones(1)),
}


def locations(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        answer(call)
    return [place(Path(warning.filename).name, warning.lineno) for warning in caught]


def place(file, line):
    """While there is a global forward hook, as in an audit, torch calls `forward` from another of its own lines."""
    return file if file == "module.py" else f"{file}:{line}"


def all_locations():
    return {label: {"warns at": locations(call)} for label, call in CALLS.items()}
