"""Runs each case in a forked process, and in a folder of its name that gets its standard error and exit status."""

import json
import os
import signal
from pathlib import Path

from parts import Saver, make, stop_at
from transformers import GPT2LMHeadModel, Trainer, TrainerCallback  # noqa: F401 (the slow imports, before any fork)

import fkat_core
from fkat_transformers import FkatCallback
from harness.tiny import fingerprint

CASES = []


def case(function):
    CASES.append(function)
    return function


def tell(value):
    Path("told.json").write_text(json.dumps(value))


def train_and_tell_the_weights(trainer):
    trainer.train()
    tell(fingerprint(trainer.model))


def stoppable(**options):
    return make(callbacks=[FkatCallback(plugins="saver", local_plugins={"saver": Saver})], **options)


@case
def unobserved():
    FkatCallback()  # another Trainer's
    train_and_tell_the_weights(make())


@case
def callbacks_that_evaluate_and_train():
    class Meddler(TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.evaluate()
            trainer.control.should_log = True  # which evaluating has turned off

        def on_epoch_end(self, *_, **__):
            make().train()

    trainer = make(
        callbacks=[FkatCallback(), Meddler()], gradient_accumulation_steps=2, logging_steps=1, num_train_epochs=2
    )
    trainer.train()
    tell([row["loss"] for row in trainer.state.log_history if "loss" in row])


@case
def all_stages():
    seen = []

    class Spy:
        @fkat_core.hookimpl
        def on_batch(self, run, batch, loss):
            seen.append([run.stage, "input_ids" in batch, loss is not None])

        @fkat_core.hookimpl
        def on_stage_end(self, run, stage):
            seen.append([stage, sorted(run.bridge.validation_results() or ())[:2]])

    trainer = make(
        callbacks=[FkatCallback(plugins="spy", local_plugins={"spy": Spy}), FkatCallback()],
        gradient_accumulation_steps=3,
        eval_strategy="epoch",
        save_strategy="steps",
        save_steps=2,
        num_train_epochs=2,
    )
    before = set(vars(trainer.accelerator)), list(trainer.callback_handler.callbacks)
    trainer.train()
    trainer.evaluate()
    trainer.predict(trainer.eval_dataset)
    assert before == (set(vars(trainer.accelerator)), trainer.callback_handler.callbacks)
    assert "training_step" not in vars(trainer)
    tell(seen)


@case
def open_run():
    train = Trainer.train
    with fkat_core.Run(plugins="transformers,loop"):
        train_and_tell_the_weights(make())
    assert Trainer.train is train


@case
def logs():
    callbacks = [FkatCallback(plugins="none")]
    trainer = make(callbacks=callbacks, logging_steps=1, eval_strategy="epoch", gradient_accumulation_steps=2)
    trainer.train()
    tell(trainer.state.log_history)


@case
def exception():
    make(lambda step: 1 / (step - 4), callbacks=[FkatCallback(plugins="none")]).train()


@case
def stop():
    trainer = stoppable(at=stop_at(4), eval_strategy="epoch", save_strategy="epoch")
    trainer.train()
    stopped = trainer.state.global_step, os.listdir("saved"), os.listdir("out")
    trainer = stoppable()
    trainer.train(resume_from_checkpoint=True)
    tell([*stopped, fingerprint(trainer.model)])


@case
def stop_in_evaluation():
    trainer = stoppable(at=stop_at(4), eval_strategy="steps", eval_steps=3)
    trainer.train()
    tell([trainer.state.global_step, os.listdir("saved")])


@case
def sigterm():
    def at(step):
        if step == 4:
            signal.raise_signal(signal.SIGTERM)

    stoppable(at=at).train()


@case
def our_error():
    fkat_core.Driver.begin_batch = None
    train_and_tell_the_weights(make(callbacks=[FkatCallback(plugins="none")]))


for function in CASES:
    folder = Path(function.__name__)
    folder.mkdir()
    pid = os.fork()
    if pid == 0:
        os.chdir(folder)
        os.environ["_FKAT_LAUNCH_FOLDER"] = os.getcwd()
        os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
        function()
        break
    _, status = os.waitpid(pid, 0)
    (folder / "status").write_text(str(os.waitstatus_to_exitcode(status)))
