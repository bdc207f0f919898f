import json
from pathlib import Path

import pytest

from fkat_core import RunFolder

JOBS = Path(__file__).with_name("jobs")
FITS = JOBS / "fits.py"


@pytest.fixture
def spied(jobs):
    """Runs a script with a plugin that notes each step and firing, and returns those notes."""

    def run(name, schedule="never"):
        spy = f"spy={JOBS / 'spy.py'}"
        jobs.run(FITS, name, FKAT_PLUGINS="spy", FKAT_LOCAL_PLUGINS=spy, FKAT_SPY_SCHEDULE=schedule)
        assert jobs.summary()["plugin_errors"] == []
        notes = [json.loads(line) for line in (jobs.folder / "seen-0.jsonl").read_text().splitlines()]
        return {kind: [tuple(note[1:]) for note in notes if note[0] == kind] for kind in ("step", "fire")}

    return run


def numbers(seen, stage="train"):
    return [number for found, number, _ in seen["step"] if found == stage]


def test_a_script_that_has_not_opted_in_is_left_alone(jobs):
    job = jobs.run("from harness.tiny import *\nt = trainer()\nt.fit(Model(), loader())\nprint(t.callbacks)")
    assert job.stdout == "[]\n"
    assert not (jobs.folder / "fkat-runs").exists()


def test_all_stages_share_one_run_and_the_sanity_check_is_none_of_them(jobs, spied):
    seen = spied("all_stages", schedule="every 2 steps or stage test and every 3 batches")
    assert numbers(seen) == [1, 2, 3, 4, 5, 6]
    assert numbers(seen, "validation") == [1, 2, 3, 4, 5]
    assert [fire for fire in seen["fire"] if fire[0] != "test"] == [("train", 2), ("train", 4), ("train", 6)]
    assert ("test", 3) in seen["fire"]
    summary = jobs.summary()
    assert (summary["status"], summary["steps"]) == ("finished", 6)
    assert summary["batches"] == {"train": 6, "validation": 5, "test": 4, "predict": 2}


def test_accumulation_makes_one_step_of_each_update_and_of_the_short_last_group(spied):
    seen = spied("accumulation", schedule="every 1 steps")
    assert seen["step"] == [("train", 1, 3), ("train", 2, 3), ("train", 3, 3), ("train", 4, 1)]
    assert seen["fire"] == [("train", step) for step in (1, 2, 3, 4)]


def test_a_strategy_that_accumulates_gradients_itself_has_the_trainers_steps(spied):
    seen = spied("accumulation_by_the_strategy")
    assert seen["step"] == [("train", step, 4) for step in range(1, 11)]


def test_each_new_model_is_a_trial_unless_it_resumes(jobs):
    jobs.run(FITS, "several_models", FKAT_PLUGINS="none")
    assert [trial["steps"] for trial in jobs.summary()["trials"]] == [4, 6, 5, 5]


def test_two_optimizers_by_hand_make_one_step_and_resume_from_it(spied):
    seen = spied("two_optimizers_by_hand")
    assert numbers(seen) == [1, 2, 3, 4, 5, 6]


def test_a_resumed_fit_counts_on_from_its_checkpoint_and_a_new_trainer_from_the_run(spied):
    seen = spied("a_new_trainer_and_a_resume")
    assert numbers(seen) == [1, 2, 3, 4, 3, 4]


def test_tuner_trials_are_not_training(spied):
    seen = spied("tuned_first")
    assert numbers(seen) == list(range(1, 31))


def test_it_never_attaches_twice(spied):
    seen = spied("a_reused_callback")
    assert numbers(seen) == [1, 2, 3, 4]


def test_the_other_package_works_with_a_callback_imported_before_it(spied):
    seen = spied("the_other_package")
    assert numbers(seen) == [1, 2, 3, 4]


def test_a_loader_without_a_length_fires_for_no_step_that_never_comes(spied):
    seen = spied("a_loader_without_a_length", schedule="every 2 steps")
    assert numbers(seen) == [1, 2, 3, 4, 5]
    assert seen["fire"] == [("train", 2), ("train", 4)]


def test_time_goes_to_the_phase_that_spent_it(jobs):
    jobs.run(FITS, "slow_in_every_phase", FKAT_PLUGINS="none")
    steps = [step for table in RunFolder(jobs.run_folder).ranks[0].steps() for step in table]
    assert len(steps) == 3
    for step in steps:
        for phase, at_least in {"input": 0.02, "forward": 0.04, "backward": 0.06, "optimizer": 0.08}.items():
            assert step.phases[phase] >= at_least
        assert sum(step.phases.values()) == pytest.approx(step.seconds, rel=1e-3)
    summary = jobs.summary()
    assert summary["time"]["checkpoint"] >= 0.1
    assert sum(summary["time"].values()) == pytest.approx(summary["wall_seconds"])


def test_an_exception_is_recorded_with_its_step_and_line(jobs):
    jobs.run(jobs.write(FITS.read_text()), "an_error_in_the_fourth_step", FKAT_PLUGINS="none", expect=1)
    summary = jobs.summary()
    assert (summary["status"], summary["steps"]) == ("failed", 3)
    crash = summary["crash"]
    assert (crash["cause"], crash["step"], crash["phase"]) == ("exception", 4, "forward")
    assert crash["location"] == jobs.line("# here")


def test_a_script_that_catches_the_error_and_trains_on_has_not_failed(jobs):
    jobs.run(FITS, "an_error_that_is_caught", FKAT_PLUGINS="none")
    assert (jobs.summary()["status"], jobs.summary()["crash"], jobs.summary()["steps"]) == ("finished", None, 3)


def test_a_bad_setting_stops_the_fit_before_its_first_step(jobs):
    script = "from harness.tiny import *\nModel.at = print\ntrainer().fit(Model(), loader())"
    job = jobs.run(script, FKAT_PLUGINS="memray", FKAT_MEMRAY_SCHEDULE="evry 10 steps", expect=1)
    assert 'FKAT_MEMRAY_SCHEDULE="evry 10 steps": unknown word "evry". Did you mean "every"?' in job.stderr
    assert job.stdout == ""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_ranks_that_lightning_starts_share_a_folder_and_write_their_own_reports(jobs, strategy):
    jobs.run(FITS, "two_ranks", strategy, FKAT_RUN_ID=None)
    (folder,) = (jobs.folder / "fkat-runs").iterdir()
    summary = jobs.summary(folder)
    assert (summary["status"], summary["world_size"], summary["steps"]) == ("finished", 2, 5)
    assert {artifact["rank"] for artifact in summary["artifacts"]} == {0, 1}


def test_a_hundred_fits_leave_nothing_behind(jobs):
    jobs.run(FITS, "a_hundred_fits", FKAT_PLUGINS="all")
    assert (jobs.summary()["steps"], jobs.summary()["plugin_errors"]) == (200, [])
    assert jobs.survivors() == []


def test_the_callback_and_schedules_are_built_from_hydra_and_lightning_cli_yaml(jobs):
    jobs.write(
        """
        _target_: fkat_lightning.FkatCallback
        plugins: [shutdown]
        shutdown:
          checkpoint: false
          signals: [SIGUSR2]
          schedule: {_target_: fkat_core.schedule.Every, steps: 3}
        """,
        "hydra.yaml",
    )
    jobs.write(
        """
        trainer:
          logger: false
          enable_checkpointing: false
          callbacks:
            - class_path: fkat_lightning.FkatCallback
              init_args:
                run_id: cli
                plugins: shutdown
                options: {shutdown: {schedule: steps 5}}
        """,
        "cli.yaml",
    )
    jobs.run(FITS, "configured_in_yaml")
    assert [jobs.summary(jobs.run_folder.with_name(name))["steps"] for name in ("run", "cli")] == [3, 5]


@pytest.mark.parametrize("broken", ["start_stage", "end_batch", "end_stage"])
def test_an_error_in_the_bridge_ends_the_recording_and_not_the_job(jobs, broken):
    job = jobs.run(FITS, "a_driver_that_fails_once", broken, FKAT_PLUGINS="none")
    assert (job.stdout, job.stderr.count("lightning: disabled after an error")) == ("5\n", 1)
    assert (jobs.summary()["status"], len(jobs.summary()["plugin_errors"])) == ("finished", 1)


def test_a_fit_inside_another_adds_no_steps_and_no_trial(jobs):
    jobs.fkat("run", FITS, "probe_inside_a_fit", FKAT_PLUGINS="loop")
    summary = jobs.summary()
    assert (summary["steps"], summary["batches"]["train"], summary["trials"]) == (12, 12, [])
