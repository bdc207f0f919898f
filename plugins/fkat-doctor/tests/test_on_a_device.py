"""Jobs on the simulated device. The benchmark in tests/benchmarks/device has many more."""

import pytest

LOOP = """
import time, torch
from fkat_device.testing import SimulatedDevice
from fkat_loop._attach import attach
attach()

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return {steps}

    def __getitem__(self, index):
        time.sleep({loading})  # loading
        return torch.ones(2)

class Batch:
    def to(self, seconds):
        device.copy(seconds)  # copying

class Encoder(torch.nn.Module):
    def forward(self):
        device.launch(0.05)
        time.sleep(0.005)

model, work = torch.nn.Linear(2, 1), 0.02
optimizer = torch.optim.SGD(model.parameters(), 0.0)
with SimulatedDevice(queue_depth=720) as device:  # room for eight steps
    for step, batch in enumerate(torch.utils.data.DataLoader(Data()), 1):
        {before}  # before
        device.launch(work, kernels=30)
        loss = model(batch).sum()
        loss.register_hook(lambda _: device.launch(2 * work, kernels=60))
        loss.backward()
        optimizer.step()
        {after}  # after
    device.synchronize()
print([file for file, _ in device.synchronizations if file != __file__])
"""


def summary_of(jobs, before="pass", after="pass", loading=0, steps=45, plugins="device,doctor,loop"):
    job = jobs.run(LOOP.format(before=before, after=after, loading=loading, steps=steps), FKAT_PLUGINS=plugins)
    assert (job.stdout, jobs.summary()["plugin_errors"]) == ("[]\n", [])
    return jobs.summary()


@pytest.mark.parametrize(
    "job",
    [
        pytest.param({}, id="the queue fills"),
        pytest.param({"after": "step % 15 or device.synchronize()"}, id="a rare item"),
        pytest.param({"before": "Batch().to(0)", "loading": 0.03}, id="hidden input and a blocking copy"),
        pytest.param({"before": "Encoder()(); Batch().to(0)", "steps": 30}, id="a copy that waits for a module"),
        pytest.param({"after": "step == 30 and time.sleep(0.35)"}, id="a pause within the lead"),
    ],
)
def test_waiting_for_a_busy_device_is_no_finding(jobs, job):
    assert summary_of(jobs, **job)["findings"] == []


@pytest.mark.parametrize(
    ("job", "kind", "marker", "advice"),
    [
        ({"loading": 0.13, "steps": 25}, "input_bound", "# loading", "num_workers"),
        ({"before": "Batch().to(0.05)", "steps": 30}, "input_bound", "# copying", "pin_memory=True"),
        ({"before": "time.sleep(0.04)", "after": "device.synchronize()"}, "host_bound", "# after", "on the device"),
        ({"before": "work = 0.003; time.sleep(0.05)"}, "host_bound", "# before", "CUDA graphs"),
        (
            {"after": "step == 30 and print(end=time.sleep(1.6) or '')"},
            "slow_step",
            "# after",
            "off the training thread",
        ),
        ({"before": "work = 0.01 if step < 25 else 0.04"}, "slowdown", None, "throttled"),
    ],
    ids=["input", "copy", "synchronisation", "launches", "pause", "kernels"],
)
def test_what_leaves_the_device_idle_or_slows_it_is_named(jobs, job, kind, marker, advice):
    (found,) = summary_of(jobs, **job)["findings"]
    assert (found["kind"], found["location"]) == (kind, marker and jobs.line(marker))
    assert advice in found["advice"]


def test_hotspots_say_how_long_the_device_idled(jobs):
    spots = summary_of(jobs, "time.sleep(0.04)", "device.synchronize()", steps=20)["hotspots"]
    waiting, working = (next(s for s in spots if s["location"] == jobs.line(mark)) for mark in ("# after", "# before"))
    assert waiting["device_idle_seconds"] < 0.4 * waiting["seconds"]
    assert working["device_idle_seconds"] > 0.8 * working["seconds"]
    assert "The lines at which the device idled longest" in jobs.fkat("summary").stdout


def test_with_nothing_to_measure_the_device_no_claim_is_made_about_time(jobs):
    summary = summary_of(jobs, after="step == 20 and time.sleep(1)", loading=0.08, steps=30, plugins="doctor,loop")
    assert summary["findings"] == []
    assert "no finding is made about time" in summary["warnings"][0]["message"]
