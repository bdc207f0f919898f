"""A query that blocks must not stop the rest of Python."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from fkat_torch import device

JOBS = Path(__file__).with_name("jobs")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_python_goes_on_while_a_query_is_blocked(jobs):
    runtime = jobs.folder / "runtime.so"
    subprocess.run(
        ["cc", "-w", "-Wl,-Bsymbolic", "-shared", "-fPIC", "-o", runtime, JOBS / "wedged_runtime.c"], check=True
    )
    assert jobs.run(JOBS / "wedged_device.py", runtime).stdout.splitlines() == [
        "True",
        "False",
        "left for the job: 0",
        "the device's runtime answered EventQuery with error 700",
    ]


@pytest.mark.gpu
def test_the_runtime_agrees_with_torch():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.cuda._sleep(10**9)
    end.record()
    assert (device.has_passed(end), device.is_idle(torch.cuda.current_stream())) == (False, False)
    torch.cuda.synchronize()
    assert (device.has_passed(end), device.is_idle(torch.cuda.current_stream())) == (True, True)
    assert device.seconds_between(start, end) == pytest.approx(start.elapsed_time(end) / 1000)
