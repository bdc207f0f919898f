"""Jobs with very many parameters, very large ones or a very large heap, whose steps are cheap all the same."""

import gc

import torch
from torch import nn

from differential.generated.tensors import SIDE, mapped


class Experts(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(experts))

    def forward(self):
        chosen = torch.randint(len(self.experts), (4,)).tolist()
        return sum(self.experts[index](torch.ones(4)).square().mean() for index in chosen)


class Table(nn.Module):
    """Uses only its first rows."""

    def __init__(self, weight, frozen):
        super().__init__()
        self.rows = nn.Embedding.from_pretrained(weight, freeze=frozen, sparse=True)

    def forward(self):
        return (self.rows(torch.randint(100, (8,))) - 2).square().mean()


def many_parameters(plan):
    # The trainers themselves visit every module in each step.
    experts = plan.random.randint(3_000, 10_000) if plan.bridge == "loop" else plan.random.randint(500, 1_500)
    plan.describe(f"{2 * experts} more parameters, of which each step uses 8")
    plan.side_branch = Experts(experts)


def add_table(plan, text, weight):
    # The Hugging Face Trainer takes the norm of all gradients, which a sparse one does not have.
    frozen = plan.bridge == "transformers" or plan.chance(0.3)
    plan.describe(f"{text} of {weight.nbytes / 1e6:.0f} MB, {'frozen' if frozen else 'with sparse updates'}")
    plan.side_branch = Table(weight, frozen)


def large_parameter(plan):
    dtype = plan.random.choice([torch.float32, torch.bfloat16])
    add_table(plan, f"a {dtype} table", torch.ones(plan.random.randint(1, 2) * 1_000_000, 64, dtype=dtype))


def transposed_parameter(plan):
    add_table(plan, "a transposed table", torch.ones(SIDE, SIDE).T)


def mapped_parameter(plan):
    add_table(plan, "a table in a mapped file", mapped(plan.random.randint(1, 4) * 1_000_000, 64))


def large_heap(plan):
    objects = plan.random.randint(4, 8) * 1_000_000
    plan.describe(f"{objects} small lists on the heap, and the model in no global variable")
    gc.disable()
    plan.heap = [[] for _ in range(objects)]
    gc.enable()


def generate(plan):
    plan.steps *= plan.random.randint(2, 8)
    plan.optimizer_class = torch.optim.SGD  # it has no state, and takes sparse gradients
    plan.random.choice([many_parameters, many_parameters, large_parameter, transposed_parameter, mapped_parameter])(
        plan
    )
    if plan.chance(0.3):
        large_heap(plan)
