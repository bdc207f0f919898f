"""What it costs to look for unused graphs in a job that validates often, and that they are still found."""

from unittest import mock

import pytest
import torch
from torch import nn

from fkat_core import hookimpl
from fkat_core.testing import FakeRun
from fkat_doctor._memory.looking.unused_graphs import UnusedGraphs
from fkat_torch import patching

MODEL = nn.Sequential(*[nn.PReLU()] * 10)


class Watcher:
    graphs = None

    @hookimpl
    def on_stage_start(self, run, stage):
        self.graphs = self.graphs or UnusedGraphs(run)
        self.graphs.stage_starts(stage)

    @hookimpl
    def on_finish(self):
        self.graphs.close()


@torch.no_grad()
def without_gradients(batch):
    MODEL(batch)


def saliency_map(batch):
    torch.autograd.grad(MODEL(batch.requires_grad_()), batch)


def train_and_validate(run, evaluate):
    for batch in run.steps(torch.ones(2, 1)):
        MODEL(batch).backward()
    for batch in run.steps(torch.ones(2, 1), "validation"):
        evaluate(batch)


def test_torch_is_patched_only_for_the_first_of_many_validations_without_graphs(tmp_path):
    with (
        FakeRun(tmp_path, {"watcher": Watcher}) as run,
        mock.patch.object(patching, "wrap", wraps=patching.wrap) as wrap,
    ):
        for _ in range(20):
            train_and_validate(run, without_gradients)
    assert wrap.call_count == 1


@pytest.mark.parametrize(("evaluate", "stages"), [(MODEL, {"validation"}), (saliency_map, set())])
def test_a_later_validation_that_builds_graphs_is_judged_all_the_same(tmp_path, evaluate, stages):
    watcher = Watcher()
    with FakeRun(tmp_path, {"watcher": watcher}) as run:
        train_and_validate(run, without_gradients)
        train_and_validate(run, evaluate)
    assert watcher.graphs.stages == stages
