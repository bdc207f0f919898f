"""A torch outside the range gets one line, and one that records no collectives by default is told to."""

import os

import pytest
import torch

from fkat_core.testing import FakeRun
from fkat_torch import versions

SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


@pytest.mark.parametrize(("version", "lines"), [("2.5.1", 1), ("2.6.0+cu124", 0), ("2.16.0", 0), ("2.17.0a0+git1", 1)])
def test_outside_the_range_one_line_says_so_and_the_run_goes_on(tmp_path, monkeypatch, version, lines):
    monkeypatch.setattr(torch, "__version__", version)
    with FakeRun(tmp_path) as run:
        run.simulate(3)
    said = [warning["message"] for warning in run.summary()["warnings"]]
    assert [f"torch {version} is not among the supported versions, 2.6 to 2.16" in line for line in said] == [
        True
    ] * lines
    assert run.summary()["steps"] == 3


@pytest.mark.parametrize(
    ("version", "given", "expected"),
    [
        ("2.7.1", {}, {SIZES[1]: "2000"}),
        ("2.10.0", {}, {SIZES[0]: "2000"}),
        ("2.10.0", {SIZES[1]: "0"}, {SIZES[1]: "0"}),
        ("2.11.0", {}, {}),
    ],
)
def test_the_record_of_collectives_is_turned_on_unless_the_user_has_chosen(monkeypatch, version, given, expected):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(os, "environ", dict(given))
    versions.record_collectives()
    assert os.environ == expected
    assert (versions.why_collectives_are_unrecorded() is None) == (not given)
