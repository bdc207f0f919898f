import json
from pathlib import Path

import pytest

from fkat_core import RunFolder

JOBS = Path(__file__).with_name("jobs")
LOOPS = JOBS / "loops.py"
SPY = f"spy={JOBS / 'batch_spy.py'}"


@pytest.fixture
def play(jobs):
    """Runs a loop, and returns its steps by stage."""

    def play(*arguments, expect=0, **env):
        play.job = jobs.run(LOOPS, *arguments, expect=expect, **{"FKAT_PLUGINS": "loop", **env})
        assert jobs.summary()["plugin_errors"] == []
        return {stage: steps_of(jobs, stage) for stage in ("train", "validation")}

    return play


def steps_of(jobs, stage="train", rank=0):
    return [step for table in RunFolder(jobs.run_folder).ranks[rank].steps(stage) for step in table]


def spent(step):
    return {phase: seconds for phase, seconds in step.phases.items() if seconds}


PLAIN = {"input": 1, "forward": 2, "backward": 4, "optimizer": 8}


def test_a_plain_loop_is_split_into_phases(play):
    steps = play("two_epochs_and_a_checkpoint")["train"]
    assert [spent(step) for step in steps] == [PLAIN] * 4 + [PLAIN | {"checkpoint": 16}, PLAIN]
    assert [step.number for step in steps if step.first_of_epoch] == [1, 4]


@pytest.mark.parametrize("loop", [["plain", 2], ["with_local_variables"]], ids=["global", "local"])
def test_plugins_get_the_batch_the_loss_and_the_model(play, loop):
    play(*loop, "--real-time", FKAT_PLUGINS="spy", FKAT_LOCAL_PLUGINS=SPY)
    assert [json.loads(line) for line in play.job.stdout.splitlines()] == [["train", True, True, "Sequential", 1]] * 2


# The batches of each step, and the phases of the second.
STEPS = {
    "accumulation": ([3, 3, 3, 1], {"input": 3, "forward": 6, "backward": 12, "optimizer": 8}),
    "accumulation_without_a_loader": ([2, 2, 2], {"forward": 4, "backward": 8, "optimizer": 8}),
    "two_optimizers": ([1, 1, 1], PLAIN),
    "an_optimizer_that_seldom_steps_and_a_break": ([1] * 5, PLAIN),
    "two_optimizers_without_a_loader": ([1, 1, 1], {"forward": 2, "backward": 4, "optimizer": 8}),
    "a_wrapped_optimizer": ([1, 1, 1], PLAIN),
    "a_closure": ([1, 1, 1], None),
    "a_scaler_that_skips": ([1] * 4, PLAIN),
    "a_bare_eval_and_train": ([1] * 3, PLAIN),
    "zipped_loaders": ([1] * 3, PLAIN | {"input": 2}),
    "statistics_first": ([1] * 5, PLAIN),
    "batches_skipped_on_resuming": ([1] * 4, PLAIN),
    "reentrant_checkpointing_and_a_gradient_penalty": ([1] * 3, {"input": 1, "backward": 4, "optimizer": 8}),
    "accelerate": ([2] * 6, {"input": 2, "forward": 4, "backward": 8, "optimizer": 8}),
    "fabric": ([1] * 3, PLAIN),
    "a_loader_on_a_thread": ([1] * 4, PLAIN),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_are_found(play, name):
    batches, second_step = STEPS[name]
    steps = play(name)
    assert [step.batches for step in steps["train"]] == batches
    assert not steps["validation"]
    if second_step:
        assert spent(steps["train"][1]) == second_step


@pytest.mark.parametrize(
    ("how", "batches"),
    [
        ("under_no_grad", 3),
        ("in_eval_mode", 3),
        ("with_no_sign_but_the_missing_backward", 3),
        ("left_by_break", 1),
        ("on_the_training_loader", 4),
        ("with_no_loader", 1),
    ],
)
def test_validation_is_a_stage_and_slows_no_step(play, how, batches):
    steps = play("validated", how)
    assert [spent(step) for step in steps["train"]] == [PLAIN] * 4
    assert len(steps["validation"]) == 2 * batches


@pytest.mark.parametrize("data", ["no loader", "a loader"])
def test_a_loop_without_an_optimizer_has_its_forward_passes_and_validation(play, data):
    steps = play("validated_without_an_optimizer", data, "--no-optimizer")
    assert [spent(step) for step in steps["train"][2:]] == [{"forward": 2, "backward": 4}] * 3
    assert [step.seconds for step in steps["validation"]] == [2]


def test_run_steps_has_forward_passes_with_neither_model_nor_optimizer(play):
    steps = play("an_explicit_run_of_a_bare_weight", "--no-model", "--unattached")
    assert spent(steps["train"][-1]) == {"forward": 2}


@pytest.mark.parametrize(("data", "phase"), [("a loader", "other"), ("no loader", "forward")])
def test_what_follows_an_update_that_raised_is_not_the_optimizers(play, data, phase):
    steps = play("an_update_that_raises", data)["train"]
    assert [step.phases["optimizer"] for step in steps] == [8] * 3
    assert steps[1].phases[phase] >= 100


@pytest.mark.parametrize(("data", "phase"), [("a loader", "other"), ("no loader", "forward")])
def test_what_follows_a_compiled_update_is_not_the_optimizers(play, data, phase):
    step = play("a_compiled_update", data, "--real-time")["train"][2]
    assert step.phases["optimizer"] >= 0.019
    assert step.phases[phase] >= 0.049


@pytest.mark.parametrize("steps", ["found", "Run"])
def test_plugins_get_the_loss_without_its_scale(jobs, play, steps):
    jobs.write("import fkat_core\n@fkat_core.hookimpl\ndef on_batch(loss): print(loss.item())", "spy.py")
    play("a_scaled_loss_of_three", steps, FKAT_PLUGINS="loop,spy", FKAT_LOCAL_PLUGINS="spy=spy.py")
    assert play.job.stdout.split() == ["3.0"] * 2


def test_compilation_and_weights_are_as_without_us(jobs, play):
    steps = play("compiled_in_every_way", "--real-time")
    unobserved = jobs.run(LOOPS, "compiled_in_every_way", "--real-time", "--unattached")
    graphs, breaks, weights = unobserved.stdout.split()
    observed = play.job.stdout.split()
    assert (observed[0], observed[2]) == (graphs, weights)
    assert int(observed[1]) <= int(breaks)
    assert [step.batches for step in steps["train"]] == [1] * 16


@pytest.mark.parametrize(
    ("fault", "step", "phase"),
    [
        ("fail", 0, None),
        ("fail_in_the_third_step: a loader", 3, "forward"),
        ("fail_in_the_third_step: no loader", 3, "forward"),
        ("fail_in_the_loader", 1, "input"),
        ("fail_in_the_update_and_save", 1, "optimizer"),
        ("fail_in_the_backward_pass", 1, "backward"),
    ],
)
def test_a_crash_has_its_step_and_an_unchanged_traceback(jobs, play, fault, step, phase):
    play(*fault.split(": "), expect=1)
    crash = jobs.summary()["crash"]
    assert (crash["cause"], crash["step"], crash["phase"]) == ("exception", step, phase)
    assert "ZeroDivisionError" in play.job.stderr
    assert "fkat_loop" not in play.job.stderr


def test_lightning_takes_over_and_no_step_counts_twice(jobs, play):
    steps = play("a_fit_between_loaders")
    assert (len(steps["train"]), len(steps["validation"])) == (5, 2)


def test_the_probes_rest_during_a_fit_and_find_a_loop_that_follows_it(jobs, play):
    steps = play("a_fit_and_then_a_loop")
    assert (len(steps["train"]), play.job.stdout.split()) == (5, ["0", "0"])


@pytest.mark.parametrize("flags", [["--unattached"], []], ids=["python", "fkat run"])
def test_an_explicit_run_gets_phases_the_model_and_the_loss(play, flags):
    steps = play("an_explicit_run", *flags, FKAT_PLUGINS="loop,spy", FKAT_LOCAL_PLUGINS=SPY)
    assert [spent(step) for step in steps["train"]] == [PLAIN] * 3
    assert json.loads(play.job.stdout.splitlines()[0]) == ["train", True, True, "Sequential", 1]


def test_phases_marked_by_hand_stand(play):
    steps = play("phases_marked_by_hand", "--unattached")["train"]
    assert [spent(step) for step in steps] == [{"input": 1, "backward": 14}] * 2


def test_an_error_of_ours_costs_one_warning(jobs):
    job = jobs.run(LOOPS, "break_the_driver", FKAT_PLUGINS="none")
    assert (job.stdout, job.stderr.count("TypeError")) == ("done\n", 1)
    assert [error["plugin"] for error in jobs.summary()["plugin_errors"]] == ["loop"]


def test_a_bad_setting_stops_the_job_before_its_first_step(jobs):
    job = jobs.run(LOOPS, "announce_training", "--real-time", expect=1, FKAT_PLUGINS="lop")
    assert job.stdout == ""
    assert 'Did you mean "loop"' in job.stderr


def test_ranks_that_are_known_only_after_init_process_group(jobs):
    ranks = [jobs.start(LOOPS, "one_of_two_ranks", rank, "--real-time", FKAT_PLUGINS="none") for rank in range(2)]
    for job in ranks:
        job.wait()
    assert (jobs.summary()["world_size"], jobs.summary()["steps"]) == (2, 4)
    assert [len(steps_of(jobs, rank=rank)) for rank in range(2)] == [4, 4]


def test_fkat_run_on_an_unchanged_script_with_a_spawned_worker(jobs):
    jobs.fkat("run", JOBS / "spawned_worker.py", FKAT_PLUGINS="none")
    assert (jobs.summary()["status"], jobs.summary()["steps"]) == ("finished", 5)
    assert len(list(jobs.run_folder.glob("ranks/*/[!.]*"))) == 1


def test_a_model_that_was_found_inside_run_steps_is_freed_when_the_script_drops_it(jobs):
    assert jobs.run(JOBS / "dropped_model.py", FKAT_PLUGINS="loop").stdout == "True True\nNone None None []\n"


def test_searching_the_heap_for_a_model_keeps_nothing_alive(jobs):
    job = jobs.fkat("run", JOBS / "dropped_outputs.py", FKAT_PLUGINS="loop")
    assert job.stdout.split() == ["False"] * 3
    assert jobs.summary()["steps"] == 3


def test_a_model_that_no_variable_leads_to_is_found_in_a_small_heap(jobs):
    assert jobs.run(JOBS / "model_in_a_class.py", FKAT_PLUGINS="loop").stdout == "True\n"


@pytest.mark.parametrize(("optimizer", "first"), [("AdamW", 8), ("SGD", 1)])
def test_a_resume_is_recognised_from_the_optimizers_state_where_that_counts_steps(play, jobs, optimizer, first):
    for _ in range(2):
        play("resumed_if_saved", optimizer, "--real-time", "--no-optimizer", expect=1)
    summary = jobs.summary()
    assert (summary["attempts"][1]["first_step"], summary["steps"]) == (first, first + 9)
    assert summary["goodput"]["repeated_steps"] == (3 if optimizer == "AdamW" else None)


def test_a_resume_goes_on_from_the_optimizer_that_has_stepped_most(play, jobs):
    play("resumed_with_a_delayed_actor", "--real-time", "--no-optimizer")
    assert jobs.summary()["steps"] == 104
