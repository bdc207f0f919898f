"""The parts that judge, on series and stacks that are made up."""

import math
import random

import pytest

from fkat_core import Frame
from fkat_core.testing import FakeRun
from fkat_doctor._analysis.onset import find_onset, stands_above
from fkat_doctor._evidence.lines import seconds_of
from fkat_doctor._evidence.samples import Sample, Samples
from fkat_doctor._evidence.stacks import CallSite, call_site_of
from fkat_doctor._evidence.steps import Steps

OWN = Frame("/job/train.py", 41, "training_step")


def library(path, function):
    return Frame(f"/env/site-packages/{path}", 1, function)


@pytest.mark.parametrize("seed", range(5))
def test_the_onset_is_found_among_noise_and_pauses(seed):
    noise = random.Random(seed)
    base = [1 + noise.random() / 3 + 50 * (index == 20) for index in range(100)]
    assert find_onset([value + (index >= 60) for index, value in enumerate(base)]) == (60, False)
    place, gradual = find_onset([value + max(index - 40, 0) / 10 for index, value in enumerate(base)])
    assert gradual
    assert abs(place - 40) <= 3


def test_bursts_from_workers_are_not_a_rise():
    assert not stands_above([9, 1] * 20, [1, 9, 1, 1, 9, 1])
    assert stands_above([19, 1] * 20, [1, 3] * 10)


@pytest.mark.parametrize(
    ("below", "doing", "direct"),
    [
        ([], "work", True),
        ([library("numpy/linalg/_linalg.py", "svd")], "work", True),
        ([library("torch/nn/modules/linear.py", "forward")], "work", False),
        ([library("torch/autograd/graph.py", "_engine_run_backward")], "backward", False),
        ([library("torch/distributed/distributed_c10d.py", "barrier")], "peers", False),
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


def test_samples_take_bounded_room_and_keep_their_weight():
    samples = Samples()
    for moment in range(1, 50_001):
        samples.add(Sample(moment, 1.0, CallSite(OWN, "work", True)))
    assert len(samples.between(0, math.inf)) < 5000
    assert seconds_of(samples.between(0, 10_000)) == pytest.approx(10_000, rel=0.01)


def test_steps_take_bounded_room_and_leave_out_warm_up_epoch_starts_and_validation(tmp_path):
    steps = Steps(completed=0)
    with FakeRun(tmp_path) as run:
        feed = run.step_feed()
        for _ in range(5):
            run.simulate(1000, forward=0.5)
            run.simulate(10, "validation", forward=9.0)
            assert steps.add(feed.table(), long=1.0) == []
    assert steps.count == sum(bucket.steps for bucket in steps.buckets) == 5000 - 3 - 4
    assert len(steps.buckets) <= 256
    assert {bucket.seconds for bucket in steps.buckets} == {0.5}
