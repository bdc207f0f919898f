"""The job is as it would be without the plugin, and no device is waited for."""

import pytest

JOB = """
import gc, math, os, sys, weakref
import fkat_core, torch
from harness.tiny import fingerprint, loader, network

def main(run):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(run.steps(loader(12)), 1):
        hidden = model(x)
        loss = (hidden - y).square().mean() + hidden.sigmoid().prod() + hidden.cumprod(0).sum() * 0.5
        (loss + hidden[hidden > (1e9 if step % 3 == 0 else -1e9)].mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.utils.swap_tensors(model[0].bias, torch.nn.Parameter(model[0].bias.detach().clone()))
    print(fingerprint(model), torch.rand(3))

gc.disable()
model, methods = network(), dict(vars(torch.amp.GradScaler))
with fkat_core.Run(plugins=sys.argv[1]) as run:
    main(run)
    memory = torch.multiprocessing.reductions.StorageWeakRef(model[0].weight.untyped_storage())
    hooks = model[0].weight._post_accumulate_grad_hooks or {}
    del model
    gc.collect()
    print(memory.expired())
print(len(hooks), methods == dict(vars(torch.amp.GradScaler)), torch._C._len_torch_dispatch_stack())
"""


@pytest.mark.parametrize("schedule", [None, "always"])
def test_weights_and_random_numbers_are_the_same_and_nothing_is_kept(jobs, schedule):
    plain = jobs.run(JOB, "loop", FKAT_RUN_ID="plain")
    observed = jobs.run(JOB, "loop,numerics", FKAT_NUMERICS_SCHEDULE=schedule)
    assert observed.stdout == plain.stdout
    assert observed.stdout.endswith("True\n0 True 0\n")
    assert [finding["kind"] for finding in jobs.summary()["findings"]] == ["non_finite_operation"]


def test_a_healthy_steps_python_calls_do_not_grow_with_the_model(jobs):
    script = """
        import sys
        import fkat_core, torch
        from harness.tiny import loader, network

        torch.manual_seed(0)
        layers = [torch.nn.Identity(), *(torch.nn.Linear(1, 1) for _ in range(int(sys.argv[1])))]
        model, calls = torch.nn.Sequential(network(), *layers), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with fkat_core.Run(plugins="loop,numerics") as run:
            for step, (x, y) in enumerate(run.steps(loader(30)), 1):
                calls.append([])
                sys.setprofile(lambda frame, event, _: event == "call" and calls[-1].append(frame.f_code.co_filename))
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()
        print(min(sum("fkat_" in file for file in files) for files in calls[19:29]))  # some steps have periodic work
    """
    small, large = (int(jobs.run(script, layers, FKAT_RUN_ID=layers).stdout) for layers in (0, 12))
    assert jobs.summary(jobs.run_folder.with_name("12"))["findings"] == []
    assert small == large > 0


DEVICE_JOB = """
import math, sys
import fkat_core, torch

device = sys.argv[1]
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
batches = [{"x": x} for x in torch.randn(20, 4, 8, device=device)]
batches[6]["x"][1, 1] = math.nan
step = 0

class Event:
    "It happens three steps after it was recorded."
    def __init__(self):
        self.due = step + 3
    def query(self):
        return step >= self.due
    def synchronize(self):
        raise SystemError("the device was waited for")

class Stream:
    record_event = Event

def read_at_once(tensor):
    raise SystemError("the device was waited for")

if device == "cpu":  # stands in for one
    torch.Tensor.is_cpu, torch.Tensor.is_cuda = property(lambda _: False), property(lambda _: True)
    torch.Tensor.item = torch.Tensor.__bool__ = read_at_once
    torch.cuda.current_stream = lambda device: Stream()
else:
    torch.cuda.set_sync_debug_mode("error")
with fkat_core.Run(plugins="loop,numerics") as run:
    for step, batch in enumerate(run.steps(batches), 1):
        optimizer.zero_grad()
        model(batch["x"]).mean().backward()
        optimizer.step()
    Event.query = lambda _: True
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["stand-in", "cuda"])
def test_a_device_is_read_later_and_the_step_is_still_exact(jobs, device):
    jobs.run(DEVICE_JOB, device, fresh=device == "cuda")
    assert jobs.summary()["plugin_errors"] == []
    (finding,) = jobs.summary()["findings"]
    assert (finding["kind"], finding["step"]) == ("non_finite_loss", 7)
    assert 'batch["x"] holds NaN. The weights did not survive' in finding["message"]
