"""What a made-up stack says about its line."""

import importlib.util

import pytest

from fkat_core import Frame
from fkat_doctor._evidence.stacks import call_site_of

OWN = Frame("/job/train.py", 41, "training_step")


def library(path, function):
    return Frame(f"/env/site-packages/{path}", 1, function)


@pytest.mark.parametrize(
    ("below", "doing", "direct"),
    [
        ([], "work", True),
        ([library("numpy/linalg/_linalg.py", "svd")], "work", True),
        ([library("torch/nn/modules/linear.py", "forward")], "work", False),
        ([library("torch/autograd/graph.py", "_engine_run_backward")], "backward", False),
        ([library("torch/distributed/distributed_c10d.py", "barrier")], "collective", False),
        ([library("torch/nn/parallel/distributed.py", "_sync_buffers")], "peers", False),
        ([library("torch/utils/data/dataloader.py", "_try_get_data")], "workers", False),
        ([library("torch/utils/data/dataloader.py", "__iter__")], "worker start", False),
        ([library("torch/serialization.py", "save")], "checkpoint", False),
        ([library("torch/_dynamo/convert_frame.py", "_compile")], "compile", False),
    ],
)
def test_what_lies_below_a_line_says_what_it_was_doing(below, doing, direct):
    assert call_site_of((library("lightning/pytorch/trainer/trainer.py", "fit"), OWN, *below))[:3] == (
        OWN,
        doing,
        direct,
    )


def ours(module, function):
    """In the module's real file, so that moving it fails a test."""
    return Frame(importlib.util.find_spec(module).origin, 1, function)


IMPORTING = Frame("<frozen importlib._bootstrap>", 241, "_call_with_frames_removed")
WRAPPER = ours("fkat_core._system.unseen_like_importlib_bootstrap", "__call__")
IN_TORCH = library("torch/_tensor.py", "backward")


@pytest.mark.parametrize(
    ("below", "is_ours"),
    [
        ([library("fkat_loop/_probes.py", "_tell")], True),
        ([WRAPPER, ours("fkat_torch.patching", "begin"), IN_TORCH], True),
        ([ours("fkat_core._plugins.listeners", "call"), IN_TORCH], True),
        ([ours("fkat_core._engine.driver", "end_batch"), IN_TORCH], True),
        ([ours("fkat_core._runtime.lifetime", "start"), IN_TORCH], True),
        ([IMPORTING, library("fkat_audit/_auditor.py", "<module>"), library("attr/_make.py", "wrap")], True),
        ([IMPORTING, library("sklearn/__init__.py", "<module>")], False),
        ([WRAPPER], False),
        ([WRAPPER, IN_TORCH], False),
        ([IN_TORCH, ours("fkat_device._simulation.autograd", "run_backward")], False),
        ([ours("fkat_core._runtime.step_loop", "steps")], False),
        ([library("fkat_torch/loading.py", "_next_data"), Frame("/job/data.py", 3, "__getitem__")], False),
    ],
)
def test_our_own_work_is_told_from_the_jobs_code_beneath_our_wrappers(below, is_ours):
    assert call_site_of((OWN, *below)).is_ours == is_ours
