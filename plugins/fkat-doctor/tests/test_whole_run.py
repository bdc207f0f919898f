"""Every second has an activity and a line. Sleeps stand for work, so that a busy machine changes no proportion much."""

import json
import re

import pytest

from fkat_core import summary_text

NO_LOADER = """
    import time, torch

    def tokenize():
        time.sleep(1.5)  # start-up

    def get_batch():
        time.sleep(0.03)  # input
        return torch.ones(4)

    tokenize()
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        model(get_batch()).sum().backward()
        optimizer.step()
    time.sleep(1)  # afterwards
"""


def spots(summary):
    return {(spot["location"], spot["phase"]): spot["seconds"] for spot in summary["hotspots"]}


def test_start_up_input_without_a_loader_and_what_follows_training_each_have_their_line(jobs):
    jobs.fkat("run", jobs.write(NO_LOADER), FKAT_PLUGINS="doctor")
    summary = jobs.summary()
    found, time = spots(summary), summary["time"]
    assert found[jobs.line("# start-up"), "startup"] > 1.2
    assert found[jobs.line("# input"), "input"] == pytest.approx(time["input"], rel=0.1)
    assert sum(seconds for (line, _), seconds in found.items() if line == jobs.line("# afterwards")) > 0.5
    assert time["input"] > 1.3 > time["forward"] - 1
    assert sum(time.values()) == pytest.approx(summary["wall_seconds"])
    assert [finding["kind"] for finding in summary["findings"]] == ["input_bound"]
    assert "time.sleep(0.03)" in summary_text(summary).partition("The lines that took longest")[2]
    changes = json.loads(jobs.fkat("compare", jobs.run_folder, jobs.run_folder, "--json").stdout)["changes"]
    assert changes["input"]["a"] > changes["forward"]["a"]


def test_the_time_before_sampling_began_goes_to_no_later_line(jobs):
    script = """
        import time
        time.sleep(2)
        import torch

        began = time.monotonic()
        time.sleep(1)  # start-up
        model = torch.nn.Linear(4, 1)
        for _ in range(3):
            model(torch.ones(4)).sum().backward()
        print(time.monotonic() - began)
    """
    since_import = float(jobs.fkat("run", jobs.write(script), FKAT_PLUGINS="doctor").stdout)
    found = spots(jobs.summary())
    assert (jobs.line("# start-up"), "startup") in found
    assert found[jobs.line("# start-up"), "startup"] < since_import + 0.5


def test_a_run_without_the_doctor_starts_no_sampler(jobs):
    script = "import sys, torch\nprint('fkat_doctor' in sys.modules)"
    assert jobs.fkat("run", jobs.write(script), FKAT_PLUGINS="-doctor").stdout == "False\n"


def test_rollouts_and_compiling_are_activities_of_their_own_and_no_pauses(jobs):
    jobs.run(
        """
        import time
        import fkat_core, torch

        class Corridor:
            def reset(self):
                return torch.ones(4)

            def step(self, action):
                time.sleep(0.01)
                return torch.ones(4)

        def slow_backend(graph, inputs):
            time.sleep(1)
            return graph

        world, policy = Corridor(), torch.nn.Linear(4, 1)
        optimizer, loss_of = torch.optim.SGD(policy.parameters(), 0.01), torch.compile(torch.sin, backend=slow_backend)
        state = world.reset()
        with fkat_core.Run(plugins="doctor,loop") as run:
            for step in run.steps(range(60)):
                for _ in range(25 * (step % 20 == 10)):
                    time.sleep(0.02)  # choosing an action
                    state = world.step(policy(state).detach())
                loss_of(policy(state)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        """,
        FKAT_DOCTOR_MIN_PAUSE=0.5,
    )
    summary = jobs.summary()
    assert summary["time"]["rollout"] > 1.5
    assert summary["time"]["compile"] > 0.7
    assert (jobs.line("choosing an action"), "rollout") in spots(summary)
    assert summary["findings"] == []


def test_under_lightning_no_hotspot_of_a_step_is_the_call_of_fit(jobs):
    jobs.run(
        """
        import time, torch
        from harness.tiny import Model, loader, trainer

        class Wide(Model):
            def __init__(self):
                super().__init__()
                self.wide = torch.nn.Parameter(torch.ones(3_000_000))

            def training_step(self, batch, index):
                return self.wide.sin().sum()

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        trainer().fit(Wide(), loader(40))
        """,
        FKAT_PLUGINS="doctor",
    )
    lines = {phase: line for line, phase in reversed(spots(jobs.summary()))}
    assert lines["optimizer"] == jobs.line("optim.Adam")
    assert lines["backward"] == jobs.line("def training_step")


def test_a_long_path_does_not_cost_a_hotspot_its_line_number(jobs):
    script = "import time, fkat_core\nwith fkat_core.Run() as run: [time.sleep(0.05) for _ in run.steps(range(20))]"
    (jobs.folder / (folder := "experiments_" * 8)).mkdir()
    jobs.run(jobs.write(script, f"{folder}/train.py"), fresh=True, FKAT_PLUGINS="doctor")
    assert re.search(r"  train\.py:2  +with", jobs.fkat("summary").stdout)


def test_an_older_runs_file_of_hotspots_is_read_and_if_damaged_costs_only_them(jobs):
    jobs.run("import fkat_core\nwith fkat_core.Run(plugins='doctor') as run: list(run.steps(range(3)))", fresh=True)
    (process,) = jobs.run_folder.glob("ranks/0/*/")
    path = process / "hotspots.json"  # as earlier versions wrote it
    path.write_text('[["other", "other", 0.5, false, "old.py:3", "main", "work()"]]')
    assert [spot["location"] for spot in jobs.summary()["hotspots"]] == ["old.py:3"]
    path.write_text('[["forward", 1')
    summary = jobs.summary()
    assert summary["steps"] == 3
    assert "hotspots.json is damaged" in summary["plugin_errors"][0]["message"]
