"""The window that nobody asked for stays within its allowance, which is 20 MB in these jobs."""

import csv
import textwrap

import pytest

PRELUDE = """
import torch, fkat_core

def memory(name):
    return int(open("/proc/self/status").read().split(name + ":")[1].split()[0]) * 1024

def train(model, forward, steps=4, accumulate=1):
    optimizer = torch.optim.AdamW(model.parameters())
    forward(-1).sum().backward()  # the largest batch, for the job's own peak
    optimizer.step()
    with fkat_core.Run() as run:
        for batch in run.steps(range(steps * accumulate), accumulate=accumulate):
            if not batch:
                run.bridge.optimizers = [optimizer]
                peak, resident = memory("VmHWM"), memory("VmRSS")
            forward(batch).sum().backward()
            if (batch + 1) % accumulate == 0:
                optimizer.step()
        print(memory("VmHWM") - peak, memory("VmRSS") - resident)
    with torch.profiler.profile() as theirs:
        torch.ones(2).sum()
    assert [event.name for event in theirs.events()].count("aten::sum") == 1
"""
UNROLLED = """
cell = torch.nn.Linear(2, 2)
def unrolled(length):
    state = torch.ones(1, 2)
    for _ in range(length):
        state = cell(state).tanh()
    return state
"""


def run(jobs, body, **env):
    job = jobs.run(PRELUDE + UNROLLED + textwrap.dedent(body), FKAT_PLUGINS="torchprof", **env)
    assert jobs.summary()["plugin_errors"] == []
    return job.stderr, *map(int, job.stdout.split())


def calls(jobs, operator):
    with jobs.artifacts("torchprof", ".csv")[0].open(newline="") as file:
        return sum(int(row["count"]) for row in csv.DictReader(file) if row["name"] == operator)


def test_accumulation_ends_it_after_whole_batches_and_the_memory_comes_back(jobs):
    body = """
        model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 12)
        train(model, lambda _: model(torch.randn(1, 8, 16)), steps=3, accumulate=8)
    """
    stderr, peak, lasting = run(jobs, body)
    assert (peak < 20_000_000, lasting < 8_000_000) == (True, True), (peak, lasting)
    assert calls(jobs, "aten::relu") == calls(jobs, "ReluBackward0") == 12
    assert "torchprof:" not in stderr


def test_it_is_skipped_if_the_last_batch_was_huge(jobs):
    stderr, peak, _ = run(jobs, "train(cell, lambda _: unrolled(5000))")
    assert "the default window is skipped" in stderr
    assert "`fkat profile torchprof`" in stderr
    assert peak < 20_000_000
    assert jobs.artifacts("torchprof") == []


@pytest.mark.parametrize("setting", [{"FKAT_TORCHPROF_SCHEDULE": "steps 2-3"}, {"FKAT_TORCHPROF_RECORD_SHAPES": "on"}])
def test_a_huge_batch_is_recorded_in_full_on_request(jobs, setting):
    run(jobs, "train(cell, lambda _: unrolled(1000))", **setting)
    assert calls(jobs, "TanhBackward0") in (1000, 2000)


@pytest.mark.parametrize(
    "forward",
    [
        "lambda batch: unrolled(20_000 if batch in (-1, 1) else 1)",
        "lambda _: cell(torch.no_grad()(unrolled)(20_000))",
    ],
    ids=["sudden", "without gradients"],
)
def test_a_huge_batch_that_nothing_announced_is_cut_short(jobs, forward):
    stderr, peak, _ = run(jobs, f"train(cell, {forward})")
    assert "a batch ran too many operators for the default window" in stderr
    assert peak < 30_000_000


def test_the_events_of_one_huge_call_are_dropped_unprocessed(jobs):
    body = """
        rnn = torch.nn.RNN(2, 2)
        train(rnn, lambda batch: rnn(torch.ones(4000 if batch in (-1, 1) else 1, 1, 2))[0])
    """
    stderr, peak, lasting = run(jobs, body)
    assert "which is dropped" in stderr
    assert "profiler_kineto.cpp" not in stderr
    assert (peak < 25_000_000, lasting < 8_000_000) == (True, True), (peak, lasting)
    assert jobs.artifacts("torchprof") == []


def test_compiling_is_not_taken_for_a_huge_batch(jobs):
    body = """
        compiled = torch.compile(unrolled, backend="aot_eager")
        train(cell, lambda batch: (unrolled if batch < 0 else compiled)(150))
    """
    assert "torchprof:" not in run(jobs, body)[0]
    assert jobs.artifacts("torchprof", ".csv")


def test_passes_that_accumulate_within_one_batch_are_recorded_whole(jobs):
    script = (
        PRELUDE
        + UNROLLED
        + textwrap.dedent("""
        with fkat_core.Run() as run:
            for step in run.steps(range(3)):
                for _ in range(32):
                    run.driver.mark("forward")
                    loss = unrolled(100).sum()
                    run.driver.mark("backward")
                    loss.backward()
    """)
    )
    assert "torchprof:" not in jobs.run(script, FKAT_PLUGINS="torchprof").stderr
    assert 100 <= calls(jobs, "aten::tanh") == calls(jobs, "TanhBackward0") < 1000
    assert "ends in the middle of step 2" in jobs.artifacts("torchprof", ".txt")[0].read_text()


@pytest.mark.parametrize(("setting", "recorded"), [({}, "CPU"), ({"FKAT_TORCHPROF_SCHEDULE": "steps 2"}, "CPU CUDA")])
def test_only_a_window_that_was_asked_for_records_the_device(jobs, setting, recorded):
    script = """
        import torch, fkat_core
        from torch.profiler import ProfilerActivity
        from fkat_device.testing import SimulatedDevice

        def without_cupti(self, activities, **arguments):
            print(*sorted(activity.name for activity in activities))
            make(self, activities=[ProfilerActivity.CPU], **arguments)

        make, torch.profiler.profile.__init__ = torch.profiler.profile.__init__, without_cupti
        torch.profiler.supported_activities = lambda: {ProfilerActivity.CPU, ProfilerActivity.CUDA}
        with SimulatedDevice(), fkat_core.Run() as run:
            for _ in run.steps(range(5)):
                torch.ones(2).sum()
    """
    assert jobs.run(script, FKAT_PLUGINS="torchprof", **setting).stdout.strip() == recorded
    assert [part["plugin"] for part in jobs.summary()["left_out"]] == ["torchprof"] * (not setting)
