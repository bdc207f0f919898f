"""What Dynamo makes of a wrapped function, and what a twin looks like."""

import inspect
from pathlib import Path

import torch

from fkat_torch.patching import caller, wrap

JOB = Path(__file__).with_name("jobs") / "compiled_modes.py"


def test_dynamo_makes_the_same_graphs_and_calls_outside_them_are_heard(jobs):
    bare, wrapped = (job.wait() for job in [jobs.start(JOB), jobs.start(JOB, "wrapped")])
    assert wrapped.stdout == bare.stdout
    assert "['save', 'scale']" in wrapped.stderr


def test_a_method_that_dynamo_traces_stays_a_real_function_with_the_same_code_names():
    original, callers = torch.nn.Module.train, []
    with wrap(torch.nn.Module, "train", lambda *_: callers.append(caller().f_code.co_filename), is_traced=True):
        twin = torch.nn.Module.train
        assert not torch.nn.Linear(1, 1).train(mode=False).training
    assert (twin is not original, type(twin), callers) == (True, type(original), [__file__])
    assert twin.__code__.co_varnames == original.__code__.co_varnames
    assert inspect.getsource(twin) == inspect.getsource(original)
    assert torch.nn.Module.train is original
