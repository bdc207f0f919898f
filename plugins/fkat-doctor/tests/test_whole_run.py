"""Every second has an activity and a line. Sleeps stand for work, so that a busy machine changes no proportion much."""

import json
import re
from pathlib import Path

import pytest

from fkat_core import summary_text

SCRIPTS = Path(__file__).with_name("jobs")
NO_LOADER = (SCRIPTS / "no_loader.py").read_text()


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
    script = (SCRIPTS / "late_import.py").read_text()
    since_import = float(jobs.fkat("run", jobs.write(script), FKAT_PLUGINS="doctor").stdout)
    found = spots(jobs.summary())
    assert (jobs.line("# start-up"), "startup") in found
    assert found[jobs.line("# start-up"), "startup"] < since_import + 0.5


def test_what_a_plugin_does_inside_a_phase_is_fkats_time_and_no_line_of_the_jobs(jobs):
    jobs.run(SCRIPTS / "slow_plugin.py")
    summary = jobs.summary()
    moved = [move["seconds"] for move in summary["time_moved"] if move["to"] == "fkat"]
    assert sum(moved) > 1.5
    assert [spot for spot in summary["hotspots"] if spot["function"] == "on_update"] == []


def test_a_run_without_the_doctor_starts_no_sampler(jobs):
    script = "import sys, torch\nprint('fkat_doctor' in sys.modules)"
    assert jobs.fkat("run", jobs.write(script), FKAT_PLUGINS="-doctor").stdout == "False\n"


def test_rollouts_and_compiling_are_activities_of_their_own_and_no_pauses(jobs):
    jobs.run(
        (SCRIPTS / "rollouts.py").read_text(),
        FKAT_DOCTOR_MIN_PAUSE=0.5,
    )
    summary = jobs.summary()
    assert summary["time"]["rollout"] > 1.5
    assert summary["time"]["compile"] > 0.7
    assert (jobs.line("choosing an action"), "rollout") in spots(summary)
    assert summary["findings"] == []


def test_under_lightning_no_hotspot_of_a_step_is_the_call_of_fit(jobs):
    jobs.run(
        (SCRIPTS / "lightning_wide.py").read_text(),
        FKAT_PLUGINS="doctor",
    )
    lines = {phase: line for line, phase in reversed(spots(jobs.summary()))}
    assert lines["optimizer"] == jobs.line("optim.Adam")
    assert lines["backward"] == jobs.line("def training_step")


def test_a_long_path_does_not_cost_a_hotspot_its_line_number(jobs):
    script = "import time, fkat_core\nwith fkat_core.Run() as run: [time.sleep(0.05) for _ in run.steps(range(20))]"
    folder = "experiments_" * 8
    (jobs.folder / folder).mkdir()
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
