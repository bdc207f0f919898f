import os
import signal
from pathlib import Path

import pytest

from fkat_core import Run, SettingsError, hookimpl
from fkat_core.testing import FakeRun
from harness.jobs import wait_until

JOBS = Path(__file__).with_name("jobs")
FIT = JOBS / "fit.py"
PLAIN = JOBS / "plain_loop.py"


def stopped(jobs):
    """The summary of a run whose ranks stopped after one step, with one checkpoint of it."""
    summary = jobs.summary()
    assert (summary["status"], summary["plugin_errors"]) == ("stopped", [])
    assert {rank["step"] for rank in summary["ranks"]} == {summary["steps"]}
    (checkpoint,) = (jobs.run_folder / "artifacts/shutdown").iterdir()
    assert jobs.artifacts("shutdown") == [checkpoint]
    assert checkpoint.name == f"step{summary['steps']}.ckpt"
    return summary


@pytest.mark.parametrize("signalled", [[0], [1], [0, 1]])
def test_sigterm_to_any_rank_stops_all_after_one_step(jobs, signalled):
    ranks = jobs.start_ranks(2, FIT, "WaitsForTheSignal", "--workers=1", FKAT_PLUGINS="shutdown,crash")
    jobs.wait_for(lambda summary: summary["steps"] > 3)
    for rank in signalled:
        ranks[rank].signal(signal.SIGTERM, group=True)  # the DataLoader's worker too
    (jobs.folder / "signalled").touch()
    assert [job.wait(143).stdout for job in ranks] == ["", ""]
    summary = stopped(jobs)
    assert (summary["crash"]["cause"], summary["crash"]["exit_code"]) == ("terminated", 143)
    assert summary["crash"]["rank"] in signalled
    wait_until(lambda: not jobs.survivors())


@pytest.mark.parametrize("target", ["process", "group"])
def test_workers_that_outlive_the_loop_still_end_with_the_trainer(jobs, target):
    jobs.run(JOBS / "workers_outlive_the_loop.py", target, FKAT_PLUGINS="shutdown", expect=143)
    assert jobs.survivors() == []


def test_a_worker_that_is_signalled_well_before_its_trainer_lives_until_the_stop(jobs):
    jobs.run(FIT, "WorkerIsSignalledFirst", "--workers=1", FKAT_PLUGINS="shutdown", expect=143)
    assert stopped(jobs)["steps"] == 5


def test_a_stop_during_validation_counts_in_batches(jobs):
    job = jobs.run(FIT, "SigtermInValidation", "--batches=5", FKAT_PLUGINS="shutdown", expect=143)
    assert "stopping after validation batch 1 (SIGTERM)" in job.stderr
    assert (stopped(jobs)["steps"], jobs.summary()["stop"]["stage"]) == (5, "validation")


def test_a_signal_between_training_and_validation_belongs_to_the_last_step(jobs):
    jobs.run(FIT, "SigtermBeforeValidation", "--batches=5", FKAT_PLUGINS="shutdown", expect=143)
    summary = stopped(jobs)
    assert (summary["crash"]["stage"], summary["crash"]["step"], summary["stop"]["stage"]) == ("train", 5, "validation")


def test_the_summary_has_the_step_in_which_the_signal_came(jobs):
    jobs.run_ranks(2, FIT, "SigtermOnRank1AtStep9", FKAT_PLUGINS="shutdown", expect=143)
    crash = stopped(jobs)["crash"]
    assert (crash["rank"], crash["step"]) == (1, 9)


def test_sigterm_to_a_job_on_one_device(jobs):
    job = jobs.start(FIT, FKAT_PLUGINS="all")
    jobs.wait_for(lambda summary: summary["steps"] > 3)
    job.signal(signal.SIGTERM)
    job.wait(143)
    assert stopped(jobs)["crash"]["cause"] == "terminated"


def test_sigterm_under_lightnings_own_launcher_leaves_a_checkpoint_that_resumes(jobs):
    job = jobs.start(FIT, "--ddp", FKAT_PLUGINS="shutdown")
    jobs.wait_for(lambda summary: summary["world_size"] == 2 and not summary["missing_ranks"] and summary["steps"] > 3)
    job.signal(signal.SIGTERM, group=True)
    job.wait(143)
    wait_until(lambda: not jobs.survivors())
    summary = stopped(jobs)
    resumed = jobs.run(JOBS / "resume.py", summary["tags"]["checkpoint"], FKAT_PLUGINS="shutdown")
    assert resumed.stdout.split() == [str(summary["steps"]), str(summary["steps"] + 2)]
    assert (jobs.summary()["status"], jobs.summary()["steps"]) == ("finished", summary["steps"] + 2)


def test_fkat_stop_lets_fit_return_despite_min_epochs(jobs):
    ranks = jobs.start_ranks(2, FIT, FKAT_PLUGINS="shutdown")
    jobs.wait_for(lambda summary: summary["steps"] > 3)
    jobs.fkat("stop")
    steps = [int(job.wait().stdout) for job in ranks]
    summary = stopped(jobs)
    assert (steps, summary["crash"], summary["batches"]["validation"]) == ([summary["steps"]] * 2, None, 0)
    assert "is not running: its status is stopped" in jobs.fkat("stop", expect=2).stderr


@pytest.mark.parametrize(("ranks", "steps"), [("0,1", {7}), ("1", {7, 8})])  # rank 0 may hear of it a step late
def test_a_schedule_on_any_rank_stops_all(jobs, ranks, steps):
    jobs.run_ranks(2, FIT, FKAT_PLUGINS="shutdown", FKAT_SHUTDOWN_SCHEDULE="steps 7", FKAT_SHUTDOWN_RANKS=ranks)
    assert stopped(jobs)["steps"] in steps


def test_a_time_limit_stops_the_run(jobs):
    jobs.run(FIT, FKAT_PLUGINS="shutdown", FKAT_SHUTDOWN_TIME_LIMIT="1s")
    assert stopped(jobs)["stop"]["reason"] == "its time limit of 1 s"


def test_a_warning_signal_inside_backward_is_acted_on_after_the_step(jobs):
    job = jobs.run(FIT, "WarningInBackward", FKAT_PLUGINS="shutdown", FKAT_SHUTDOWN_SIGNALS="usr1")
    summary = stopped(jobs)
    assert (job.stdout, summary["steps"], summary["crash"]) == ("5\n", 5, None)


@pytest.mark.parametrize("signals", ["", "SIGUSR1"])
def test_lightnings_slurm_requeue_keeps_working(jobs, signals):
    scontrol = jobs.write('#!/bin/sh\necho "$@" > requeued\n', "scontrol")
    scontrol.chmod(0o755)
    slurm = {"SLURM_NTASKS": 1, "SLURM_JOB_ID": 77, "SLURM_JOB_NAME": "job", "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
    env = {"PATH": f"{jobs.folder}:{os.environ['PATH']}", "SLURM_NODEID": 0, "SLURM_NODELIST": "127.0.0.1", **slurm}
    job = jobs.run(
        FIT, "WarningInBackward", "--max-steps=8", FKAT_PLUGINS="shutdown", FKAT_SHUTDOWN_SIGNALS=signals, **env
    )
    assert (jobs.folder / "requeued").read_text() == "requeue 77\n"
    assert len(list(jobs.folder.glob("hpc_ckpt_*.ckpt"))) == 1
    assert job.stdout == ("5\n" if signals else "8\n")


@pytest.mark.parametrize(("method", "stage"), [("validate", "validation"), ("test", "test"), ("predict", "predict")])
def test_evaluation_stops_too(jobs, method, stage):
    script = f"from harness.tiny import *\ntrainer().{method}(Model(), loader(1000))"
    jobs.run_ranks(2, script, FKAT_PLUGINS="shutdown", FKAT_SHUTDOWN_SCHEDULE="every 6 batches")
    summary = jobs.summary()
    assert (summary["status"], summary["batches"][stage], summary["artifacts"]) == ("stopped", 6, [])


def test_sigterm_in_the_middle_of_validation_does_not_wait_for_its_end(jobs):
    script = JOBS / "preempted_in_validation.py"
    jobs.run(script, FKAT_PLUGINS="shutdown", expect=143)
    assert (stopped(jobs)["steps"], jobs.summary()["batches"]["validation"]) == (3, 6)


def test_a_plain_loop_sees_should_stop_once_and_exits_with_143(jobs):
    job = jobs.run(PLAIN, fresh=True, FKAT_PLUGINS="shutdown", expect=143)
    assert job.stdout == "saving after 6\n"
    assert (jobs.summary()["status"], jobs.summary()["crash"]["cause"]) == ("stopped", "terminated")


@pytest.mark.parametrize(
    ("stage", "batch", "saved_at"),
    [("train", "4", "1.5"), ("train", "5", "2.1"), ("validation", "3", "2.2")],
)
def test_a_plain_loop_gets_to_save_once_wherever_the_signal_comes(jobs, stage, batch, saved_at):
    job = jobs.run(JOBS / "plain_epochs.py", stage, batch, FKAT_PLUGINS="shutdown", expect=143)
    assert job.stdout == f"saving at {saved_at}\n"


@pytest.mark.parametrize(
    ("handler", "output"), [("before training", "heard\n9\n"), ("during it", "heard\n9\n"), ("ignored", "9\n")]
)
def test_the_jobs_own_handler_decides_what_sigterm_does(jobs, handler, output):
    job = jobs.run(JOBS / "own_handler.py", handler, fresh=True, FKAT_PLUGINS="shutdown,crash")
    assert (job.stdout, jobs.summary()["status"]) == (output, "finished")


def test_a_handler_that_lightning_has_composed_with_its_own_is_still_the_jobs(jobs):
    bare = jobs.run(FIT, "HasItsOwnHandler", expect=None)
    observed = jobs.run(FIT, "HasItsOwnHandler", FKAT_PLUGINS="shutdown", expect=bare.returncode)
    assert observed.stdout == bare.stdout == "heard\n"
    assert jobs.summary()["stop"] is None


@pytest.mark.parametrize(("library", "status"), [("CDLL", 143), ("PyDLL", -signal.SIGKILL)])
def test_a_rank_stuck_in_native_code_is_ended_after_its_stack_is_saved(jobs, library, status):
    job = jobs.start(PLAIN.read_text(), library, fresh=True, FKAT_PLUGINS="shutdown,crash", FKAT_SHUTDOWN_GRACE="1s")
    jobs.wait_for(lambda summary: summary["steps"] == 4)
    job.signal(signal.SIGTERM)
    job.wait(status)
    wait_until(lambda: not jobs.survivors())
    summary = jobs.summary()
    assert (summary["status"], summary["crash"]["cause"], summary["crash"]["step"]) == ("failed", "terminated", 5)
    assert summary["crash"]["location"] == jobs.line("# here")


def test_a_step_that_is_busy_for_longer_than_the_grace_is_waited_for(jobs):
    settings = {"FKAT_PLUGINS": "shutdown,crash", "FKAT_SHUTDOWN_GRACE": "5s", "FKAT_CRASH_HANG_TIMEOUT": "10s"}
    job = jobs.run(JOBS / "long_rollout.py", **settings)
    assert (job.stdout, jobs.summary()["status"]) == ("saving\n", "stopped")


class Tracker:
    def __init__(self, **tags):
        self.tags, self.history = tags, []

    @hookimpl
    def publish_tags(self, tags):
        self.tags.update(tags)
        self.history += [tags["shutdown"]] if "shutdown" in tags else []

    @hookimpl
    def read_tags(self):
        self.reads = getattr(self, "reads", 0) + 1
        return dict(self.tags)


def test_a_trackers_tag_stops_the_run_and_is_answered(tmp_path, monkeypatch):
    monkeypatch.setenv("SHUTDOWN_DETECTION_INTERVAL", "0.05")
    tracker = Tracker(shutdown="true", shutdown_info=str([{"Strategy": "old"}, {"Strategy": "Preempt"}]))
    with FakeRun(tmp_path, {"shutdown": None, "tracker": tracker}) as run:
        for _ in run.steps(range(100)):
            wait_until(lambda: run.stop_request)  # training is stuck while the tag is found
    assert run.summary()["stop"]["reason"] == "the tag shutdown, with the strategy Preempt"
    assert (run.step, tracker.history) == (2, ["SHUTTING_DOWN", "JOB_FINISHED"])

    tracker.reads = 0
    with FakeRun(tmp_path, {"shutdown": None, "tracker": tracker}) as run:
        for _ in run.steps(range(3)):
            wait_until(lambda: tracker.reads > 12)
    assert (run.status, run.step) == ("finished", 3)


def test_clearing_the_tag_stops_nothing(tmp_path):
    tracker = Tracker(shutdown="false")
    tracker.reads = 0
    with FakeRun(
        tmp_path, {"shutdown": None, "tracker": tracker}, shutdown={"poll_interval": 0.05, "grace": 0.4}
    ) as run:
        for step in run.steps(range(4)):
            if step == 1:
                tracker.tags["shutdown"] = ""
            if step == 2:
                run.set_tags({"shutdown": "no"})
                run.set_tags({"shutdown": ""})
            wait_until(lambda step=step: tracker.reads > 12 * step)
    assert (run.status, run.step, run.summary()["stop"]) == ("finished", 4, None)


def test_handlers_are_restored(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with Run(dir=tmp_path, plugins="shutdown") as run:
        during = [signal.getsignal(signal.SIGTERM) for _ in run.steps([1])]
    assert during != [before] == [signal.getsignal(signal.SIGTERM)]
    assert signal.set_wakeup_fd(-1) == -1


def test_an_unknown_signal_is_refused(tmp_path):
    with pytest.raises(SettingsError, match=r'shutdown\.signals="USR7": .* unknown name "USR7"'):
        Run(dir=tmp_path, plugins="shutdown", shutdown={"signals": "USR7"}).__enter__()
