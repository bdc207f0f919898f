"""Importing the Trainer takes seconds, so one process does it and forks for each case, as the harness does."""

import json
from pathlib import Path

import pytest

from fkat_core import RunFolder, summarize
from harness.jobs import Jobs

JOBS = Path(__file__).with_name("jobs")


class Case:
    def __init__(self, folder, expect):
        self.folder, self.run_folder = folder, folder / "fkat-runs" / "run"
        self.stderr = (folder / "stderr").read_text()
        assert int((folder / "status").read_text()) == expect, self.stderr

    @property
    def told(self):
        return json.loads((self.folder / "told.json").read_text())

    @property
    def summary(self):
        return summarize(self.run_folder)

    @property
    def steps(self):
        return [step for table in RunFolder(self.run_folder).ranks[0].steps() for step in table]


@pytest.fixture(scope="module")
def case(tmp_path_factory, zygote):
    jobs = Jobs(tmp_path_factory.mktemp("cases"), zygote)
    try:
        jobs.run(JOBS / "cases.py")
    finally:
        jobs.end_all()
    return lambda name, expect=0: Case(jobs.folder / name, expect)


def test_a_trainer_that_has_not_opted_in_is_left_alone(case):
    assert not case("unobserved").run_folder.exists()


def test_steps_batches_and_stages_are_counted_once(case):
    job = case("all_stages")
    assert [(step.number, step.batches) for step in job.steps] == list(enumerate([3, 3, 3, 1] * 2, 1))
    assert job.summary["batches"] == {"train": 20, "validation": 9, "test": 0, "predict": 3}
    assert (job.summary["status"], job.summary["plugin_errors"]) == ("finished", [])


def test_time_is_split_into_phases(case):
    steps = case("all_stages").steps
    assert all(step.phases[phase] > 0 for step in steps for phase in ("input", "forward", "backward", "optimizer"))
    assert [step.number for step in steps if step.phases["checkpoint"]] == [3, 7]


def test_plugins_get_batches_losses_and_validation_results(case):
    seen = case("all_stages").told
    assert seen[9:14] == [
        ["train", True, True],
        *[["validation", True, False]] * 3,
        ["validation", ["epoch", "eval_loss"]],
    ]


def test_callbacks_that_evaluate_or_train_another_model_change_no_step_or_loss(case):
    job = case("callbacks_that_evaluate_and_train")
    lines = RunFolder(job.run_folder).ranks[0].metrics()
    assert [step.number for step in job.steps] == list(range(1, 11))
    assert [row.values["loss"] for row in lines if "loss" in row.values] == pytest.approx(job.told, rel=1e-3)


def test_the_loss_the_rate_and_what_the_trainer_logs_are_recorded(case):
    job = case("logs")
    lines = list(RunFolder(job.run_folder).ranks[0].metrics())
    for ours, theirs in [("loss", "loss"), ("lr", "learning_rate"), ("grad_norm",) * 2, ("eval_loss",) * 2]:
        logged = {row["step"]: row[theirs] for row in job.told if theirs in row}
        assert logged
        assert {row.step: row.values[ours] for row in lines if ours in row.values} == pytest.approx(logged, rel=1e-3)


def test_an_open_run_is_joined_and_the_weights_are_unchanged(case):
    assert len(case("open_run").steps) == 10
    assert case("open_run").told == case("unobserved").told


def test_an_exception_has_its_step_and_an_unchanged_traceback(case):
    job = case("exception", expect=1)
    crash = job.summary["crash"]
    assert (crash["cause"], crash["step"], crash["phase"]) == ("exception", 4, "forward")
    assert "fkat_transformers" not in job.stderr


def test_training_resumes_from_a_stop_as_if_it_had_gone_on(case):
    job = case("stop")
    assert job.told == [4, ["step4"], ["checkpoint-4"], case("unobserved").told]
    assert [step.number for step in job.steps] == list(range(1, 11))
    assert job.summary["batches"]["validation"] == 0


def test_a_stop_cuts_an_evaluation_short(case):
    job = case("stop_in_evaluation")
    assert job.told == [3, ["step3"]]
    assert (job.summary["status"], job.summary["batches"]["validation"]) == ("stopped", 1)


def test_sigterm_leaves_a_checkpoint_and_exit_status_143(case):
    job = case("sigterm", expect=143)
    assert (job.summary["status"], job.summary["steps"]) == ("stopped", 4)
    assert (job.folder / "saved" / "step4" / "optimizer.pt").exists()


def test_an_error_of_ours_costs_one_warning(case):
    job = case("our_error")
    assert job.told == case("unobserved").told
    assert job.stderr.count("TypeError") == 1
    assert [error["plugin"] for error in job.summary["plugin_errors"]] == ["transformers"]


def test_two_ranks_import_it_inside_a_run_and_stop_together(jobs):
    ranks = jobs.run_ranks(2, JOBS / "slow_rank_that_stops.py")
    (step,) = {int(job.stdout.split()[-1]) for job in ranks}
    summary = jobs.summary()
    assert (summary["status"], summary["steps"], summary["plugin_errors"]) == ("stopped", step, [])
    assert {"rng_state_0.pth", "rng_state_1.pth"} <= {path.name for path in jobs.folder.glob(f"saved/step{step}/*")}
    assert [(finding["rank"], finding["phase"]) for finding in summary["findings"]] == [(1, "forward")]


def test_fkat_run_on_an_unchanged_script(jobs):
    jobs.fkat("run", JOBS / "unchanged.py", FKAT_PLUGINS="none")
    assert (jobs.summary()["status"], jobs.summary()["steps"], jobs.summary()["batches"]["train"]) == (
        "finished",
        10,
        10,
    )
