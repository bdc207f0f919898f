import json
import textwrap

import pytest

from fkat_core import RunFolder

SPY = """
import json, os
from fkat_core import hookimpl

def note(*what):
    with open(f"seen-{os.environ.get('RANK', 0)}.jsonl", "a") as file:
        print(json.dumps(what), file=file)

@hookimpl
def on_step(step):
    note("step", step.stage, step.number, step.batches)

@hookimpl
def on_schedule_fire(window):
    note("fire", window.stage, window.first_step)
"""


@pytest.fixture
def spied(jobs):
    """Runs a script with a plugin that notes each step and firing, and returns those notes."""

    def run(script, schedule="never", **env):
        jobs.write(SPY, "spy.py")
        env = {"FKAT_PLUGINS": "spy", "FKAT_LOCAL_PLUGINS": "spy=spy.py", "FKAT_SPY_SCHEDULE": schedule, **env}
        jobs.run("from harness.tiny import *\n" + textwrap.dedent(script), **env)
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
    seen = spied(
        """
        model, t = Model(), trainer(max_epochs=2)
        t.fit(model, loader(3), loader(2))
        t.validate(model, loader(1))
        t.test(model, loader(4))
        t.predict(model, loader(2))
        """,
        schedule="every 2 steps or stage test and every 3 batches",
    )
    assert numbers(seen) == [1, 2, 3, 4, 5, 6]
    assert numbers(seen, "validation") == [1, 2, 3, 4, 5]
    assert [fire for fire in seen["fire"] if fire[0] != "test"] == [("train", 2), ("train", 4), ("train", 6)]
    assert ("test", 3) in seen["fire"]
    summary = jobs.summary()
    assert (summary["status"], summary["steps"]) == ("finished", 6)
    assert summary["batches"] == {"train": 6, "validation": 5, "test": 4, "predict": 2}


def test_accumulation_makes_one_step_of_each_update_and_of_the_short_last_group(spied):
    seen = spied("trainer(accumulate_grad_batches=3).fit(Model(), loader(10))", schedule="every 1 steps")
    assert seen["step"] == [("train", 1, 3), ("train", 2, 3), ("train", 3, 3), ("train", 4, 1)]
    assert seen["fire"] == [("train", step) for step in (1, 2, 3, 4)]


def test_a_strategy_that_accumulates_gradients_itself_has_the_trainers_steps(spied):
    seen = spied(
        """
        class LikeDeepSpeed(lightning.pytorch.strategies.SingleDeviceStrategy):
            handles_gradient_accumulation = True
        t = trainer(strategy=LikeDeepSpeed(), accumulate_grad_batches=4)
        t.fit(Model(), loader(40))
        assert t.global_step == 10
        """
    )
    assert seen["step"] == [("train", step, 4) for step in range(1, 11)]


def test_each_new_model_is_a_trial_unless_it_resumes(jobs):
    script = """
        from harness.tiny import *
        first = Model()
        trainer().fit(first, loader(2))
        trainer().fit(first, loader(1))
        wrapper = Model()
        wrapper.net = first.net
        trainer().fit(wrapper, loader(1))

        (t := trainer()).fit(Model(), loader(3))
        t.save_checkpoint("a.ckpt")
        trainer(max_epochs=2).fit(Model(), loader(3), ckpt_path="a.ckpt")

        frozen = torch.nn.Linear(16, 16).requires_grad_(False)
        for _ in range(2):
            model = Model()
            model.net = torch.nn.Sequential(frozen, model.net)
            trainer().fit(model, loader(5))
    """
    jobs.run(script, FKAT_PLUGINS="none")
    assert [trial["steps"] for trial in jobs.summary()["trials"]] == [4, 6, 5, 5]


def test_two_optimizers_by_hand_make_one_step_and_resume_from_it(spied):
    seen = spied(
        """
        class Two(Model):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False
            def training_step(self, batch, batch_idx):
                for optimizer in self.optimizers():
                    self.manual_backward(self.loss(batch))
                    optimizer.step()
                    optimizer.zero_grad()
            def configure_optimizers(self):
                return [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in (self.net[0], self.net[3])]
        t = trainer()
        t.fit(Two(), loader(3))
        t.save_checkpoint("a.ckpt")
        trainer(max_epochs=2).fit(Two(), loader(3), ckpt_path="a.ckpt")
        """
    )
    assert numbers(seen) == [1, 2, 3, 4, 5, 6]


def test_a_resumed_fit_counts_on_from_its_checkpoint_and_a_new_trainer_from_the_run(spied):
    seen = spied(
        """
        t = trainer()
        t.fit(Model(), loader(2))
        t.save_checkpoint("a.ckpt")
        trainer().fit(Model(), loader(2))
        trainer(max_epochs=2).fit(Model(), loader(2), ckpt_path="a.ckpt")
        assert "Fkat" not in str(torch.load("a.ckpt")["callbacks"])
        """
    )
    assert numbers(seen) == [1, 2, 3, 4, 3, 4]


def test_tuner_trials_are_not_training(spied):
    seen = spied(
        """
        from lightning.pytorch.tuner import Tuner
        model, t = Model(), trainer()
        model.lr = 0.01
        Tuner(t).lr_find(model, loader(30), num_training=15)
        t.fit(model, loader(30))
        """
    )
    assert numbers(seen) == list(range(1, 31))


def test_it_never_attaches_twice(spied):
    seen = spied(
        """
        from fkat_lightning import FkatCallback
        reused = [FkatCallback()]
        for _ in range(2):
            t = trainer(callbacks=reused)
            t.fit(Model(), loader(2))
            assert t.callbacks == reused[:1]
        """
    )
    assert numbers(seen) == [1, 2, 3, 4]


def test_the_other_package_works_with_a_callback_imported_before_it(spied):
    seen = spied(
        """
        from fkat_lightning import FkatCallback
        import pytorch_lightning as pl
        class Old(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = network()
            training_step, configure_optimizers, at, loss = (
                Model.training_step, Model.configure_optimizers, Model.at, Model.loss)
        assert isinstance(FkatCallback(), pl.Callback)
        for callbacks in ([], [FkatCallback()]):
            pl.Trainer(max_epochs=1, logger=False, accelerator="cpu", callbacks=callbacks).fit(Old(), loader(2))
        """
    )
    assert numbers(seen) == [1, 2, 3, 4]


def test_a_loader_without_a_length_fires_for_no_step_that_never_comes(spied):
    seen = spied("trainer(max_epochs=1).fit(Model(), (batch for batch in loader(5)))", schedule="every 2 steps")
    assert numbers(seen) == [1, 2, 3, 4, 5]
    assert seen["fire"] == [("train", 2), ("train", 4)]


def test_time_goes_to_the_phase_that_spent_it(jobs):
    jobs.run(
        """
        import time
        from harness.tiny import *
        def collate(items):
            time.sleep(0.02)
            return torch.utils.data.default_collate(items)
        class Slow(Model):
            def training_step(self, batch, batch_idx):
                time.sleep(0.04)
                loss = self.loss(batch)
                loss.register_hook(lambda grad: time.sleep(0.06))
                return loss
            def configure_gradient_clipping(self, *args, **kwargs):
                time.sleep(0.08)
            def on_save_checkpoint(self, checkpoint):
                time.sleep(0.1)
        trainer(enable_checkpointing=True).fit(Slow(), loader(3, collate_fn=collate))
        """,
        FKAT_PLUGINS="none",
    )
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
    script = """
        from harness.tiny import *
        class Broken(Model):
            def at(self, step):
                1 / (step - 4)  # here
        trainer().fit(Broken(), loader())
    """
    jobs.run(script, FKAT_PLUGINS="none", expect=1)
    summary = jobs.summary()
    assert (summary["status"], summary["steps"]) == ("failed", 3)
    crash = summary["crash"]
    assert (crash["cause"], crash["step"], crash["phase"]) == ("exception", 4, "forward")
    assert crash["location"] == jobs.line("# here")


def test_a_script_that_catches_the_error_and_trains_on_has_not_failed(jobs):
    script = """
        from harness.tiny import *
        class Broken(Model):
            def at(self, step):
                raise torch.OutOfMemoryError("try a smaller batch")
        try:
            trainer().fit(Broken(), loader())
        except torch.OutOfMemoryError:
            trainer().fit(Model(), loader(3))
    """
    jobs.run(script, FKAT_PLUGINS="none")
    assert (jobs.summary()["status"], jobs.summary()["crash"], jobs.summary()["steps"]) == ("finished", None, 3)


def test_a_bad_setting_stops_the_fit_before_its_first_step(jobs):
    script = "from harness.tiny import *\nModel.at = print\ntrainer().fit(Model(), loader())"
    job = jobs.run(script, FKAT_PLUGINS="memray", FKAT_MEMRAY_SCHEDULE="evry 10 steps", expect=1)
    assert 'FKAT_MEMRAY_SCHEDULE="evry 10 steps": unknown word "evry". Did you mean "every"?' in job.stderr
    assert job.stdout == ""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_ranks_that_lightning_starts_share_a_folder_and_write_their_own_reports(jobs, strategy):
    script = f"""
        import pickle
        from harness.tiny import *
        from fkat_lightning import FkatCallback
        if __name__ == "__main__":
            callback = pickle.loads(pickle.dumps(FkatCallback(plugins="memray", memray={{"flamegraph": False}})))
            trainer(strategy="{strategy}", devices=2, callbacks=[callback]).fit(Model(), loader(10))
    """
    jobs.run(script, FKAT_RUN_ID=None)
    (folder,) = (jobs.folder / "fkat-runs").iterdir()
    summary = jobs.summary(folder)
    assert (summary["status"], summary["world_size"], summary["steps"]) == ("finished", 2, 5)
    assert {artifact["rank"] for artifact in summary["artifacts"]} == {0, 1}


def test_a_hundred_fits_leave_nothing_behind(jobs):
    script = """
        import os, signal, threading, psutil
        from harness.tiny import *
        from harness.jobs import wait_until
        from fkat_core.toolkit import own_threads
        def census():
            wait_until(lambda: "fkat-reports" not in [thread.name for thread in own_threads()])
            threads = sorted(thread.name for thread in threading.enumerate())
            return threads, signal.getsignal(signal.SIGTERM), sys.getprofile()
        import sys, time
        model = Model()
        for fit in range(100):
            trainer().fit(model, loader(2))
            if fit == 20:
                before, descriptors = census(), psutil.Process().num_fds()
        assert census() == before, (census(), before)
        assert psutil.Process().num_fds() < descriptors + 10  # background threads open files for a moment
        for module in model.modules():
            assert not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
        for parameter in model.parameters():
            assert not (parameter._backward_hooks or parameter._post_accumulate_grad_hooks)
    """
    jobs.run(script, FKAT_PLUGINS="all")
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
    script = """
        import hydra, omegaconf
        from harness.tiny import *
        trainer(callbacks=[hydra.utils.instantiate(omegaconf.OmegaConf.load("hydra.yaml"))]).fit(Model(), loader())
        from lightning.pytorch.cli import LightningCLI
        cli = LightningCLI(Model, args=["--config=cli.yaml"], run=False, save_config_callback=None)
        cli.trainer.fit(cli.model, loader())
    """
    jobs.run(script)
    assert [jobs.summary(jobs.run_folder.with_name(name))["steps"] for name in ("run", "cli")] == [3, 5]


@pytest.mark.parametrize("broken", ["start_stage", "end_batch", "end_stage"])
def test_an_error_in_the_bridge_ends_the_recording_and_not_the_job(jobs, broken):
    script = f"""
        import fkat_core
        from harness.tiny import *
        def once(*_):
            fkat_core.Driver.{broken} = original
            raise AttributeError("renamed")
        original, fkat_core.Driver.{broken} = fkat_core.Driver.{broken}, once
        t = trainer(max_steps=5)
        t.fit(Model(), loader(9))
        print(t.global_step)
    """
    job = jobs.run(script, FKAT_PLUGINS="none")
    assert (job.stdout, job.stderr.count("lightning: disabled after an error")) == ("5\n", 1)
    assert (jobs.summary()["status"], len(jobs.summary()["plugin_errors"])) == ("finished", 1)
