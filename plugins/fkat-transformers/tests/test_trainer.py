"""Importing the Trainer takes seconds, so one process does it and forks for each case, as the harness does."""

import json
import textwrap

import pytest

from fkat_core import RunFolder, summarize
from harness.jobs import Jobs

PARTS = """
import json, os, signal, sys, time, torch, fkat_core, transformers
from harness.tiny import fingerprint

def make(at=lambda step: None, trainer_class=None, callbacks=(), rows=20, **options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (rows, 6))]
    defaults = dict(per_device_train_batch_size=2, per_device_eval_batch_size=2, num_train_epochs=1, save_strategy="no")
    args = transformers.TrainingArguments("out", use_cpu=True, report_to=[], disable_tqdm=True, **defaults | options)
    trainer = (trainer_class or transformers.Trainer)(
        model, args, train_dataset=data, eval_dataset=data[:6], callbacks=list(callbacks)
    )
    model.register_forward_pre_hook(lambda *_: (at(trainer.state.global_step + 1), None)[1])
    return trainer

def tell(value):
    with open("told.json", "w") as file: json.dump(value, file)

class Spy:
    seen = []
    @fkat_core.hookimpl
    def on_batch(self, run, batch, loss): self.seen.append([run.stage, "input_ids" in batch, loss is not None])
    @fkat_core.hookimpl
    def on_stage_end(self, run, stage): self.seen.append([stage, sorted(run.bridge.validation_results() or ())[:2]])

class Saver:
    @fkat_core.hookimpl
    def on_start(self, run): run.stop_on_signals([signal.SIGTERM], 60)
    @fkat_core.hookimpl
    def on_stop(self, run):
        if run.bridge.can_checkpoint: run.bridge.save_checkpoint(f"saved/step{run.step}")

def stoppable(**options):
    from fkat_transformers import FkatCallback
    return make(callbacks=[FkatCallback(plugins="saver", local_plugins={"saver": Saver})], **options)

def stop_at(when): return lambda step: step == when and fkat_core.current_run().request_stop("asked")
"""

CASES = {
    "unobserved": """
        FkatCallback()  # another Trainer's
        trainer = make(); trainer.train(); tell(fingerprint(trainer.model))
    """,
    "all stages": """
        callbacks = [FkatCallback(plugins="spy", local_plugins={"spy": Spy}), FkatCallback()]
        options = dict(eval_strategy="epoch", save_strategy="steps", save_steps=2, num_train_epochs=2)
        trainer = make(callbacks=callbacks, gradient_accumulation_steps=3, **options)
        before = set(vars(trainer.accelerator)), list(trainer.callback_handler.callbacks)
        trainer.train(); trainer.evaluate(); trainer.predict(trainer.eval_dataset)
        assert before == (set(vars(trainer.accelerator)), trainer.callback_handler.callbacks)
        assert "training_step" not in vars(trainer)
        tell(Spy.seen)
    """,
    "open run": """
        train = transformers.Trainer.train
        with fkat_core.Run(plugins="transformers,loop"):
            trainer = make(); trainer.train(); tell(fingerprint(trainer.model))
        assert transformers.Trainer.train is train
    """,
    "logs": """
        trainer = make(callbacks=[FkatCallback(plugins="none")], logging_steps=1, eval_strategy="epoch",
                       gradient_accumulation_steps=2)
        trainer.train(); tell(trainer.state.log_history)
    """,
    "exception": "make(lambda step: 1 / (step - 4), callbacks=[FkatCallback(plugins='none')]).train()",
    "stop": """
        trainer = stoppable(at=stop_at(4), eval_strategy="epoch", save_strategy="epoch")
        trainer.train()
        stopped = trainer.state.global_step, os.listdir("saved"), os.listdir("out")
        trainer = stoppable(); trainer.train(resume_from_checkpoint=True)
        tell([*stopped, fingerprint(trainer.model)])
    """,
    "stop in evaluation": """
        trainer = stoppable(at=stop_at(4), eval_strategy="steps", eval_steps=3)
        trainer.train(); tell([trainer.state.global_step, os.listdir("saved")])
    """,
    "sigterm": "stoppable(at=lambda step: step == 4 and signal.raise_signal(signal.SIGTERM)).train()",
    "our error": """
        fkat_core.Driver.begin_batch = None
        trainer = make(callbacks=[FkatCallback(plugins="none")]); trainer.train(); tell(fingerprint(trainer.model))
    """,
}

FORK_EACH = """
from fkat_transformers import FkatCallback
transformers.Trainer, transformers.GPT2LMHeadModel
for name, source in CASES.items():
    os.mkdir(name)
    if not (pid := os.fork()):
        os.chdir(name)
        os.environ["_FKAT_LAUNCH_FOLDER"] = os.getcwd()
        os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
        exec(source)
        break
    with open(f"{name}/status", "w") as file: print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=file)
"""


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
        jobs.run(f"{PARTS}\nCASES = { ({name: textwrap.dedent(case) for name, case in CASES.items()})!r}\n{FORK_EACH}")
    finally:
        jobs.end_all()
    return lambda name, expect=0: Case(jobs.folder / name, expect)


def test_a_trainer_that_has_not_opted_in_is_left_alone(case):
    assert not case("unobserved").run_folder.exists()


def test_steps_batches_and_stages_are_counted_once(case):
    job = case("all stages")
    assert [(step.number, step.batches) for step in job.steps] == list(enumerate([3, 3, 3, 1] * 2, 1))
    assert job.summary["batches"] == {"train": 20, "validation": 9, "test": 0, "predict": 3}
    assert (job.summary["status"], job.summary["plugin_errors"]) == ("finished", [])


def test_time_is_split_into_phases(case):
    steps = case("all stages").steps
    assert all(step.phases[phase] > 0 for step in steps for phase in ("input", "forward", "backward", "optimizer"))
    assert [step.number for step in steps if step.phases["checkpoint"]] == [3, 7]


def test_plugins_get_batches_losses_and_validation_results(case):
    seen = case("all stages").told
    assert seen[9:14] == [
        ["train", True, True],
        *[["validation", True, False]] * 3,
        ["validation", ["epoch", "eval_loss"]],
    ]


def test_the_loss_the_rate_and_what_the_trainer_logs_are_recorded(case):
    job = case("logs")
    lines = list(RunFolder(job.run_folder).ranks[0].metrics())
    for ours, theirs in [("loss", "loss"), ("lr", "learning_rate"), ("grad_norm",) * 2, ("eval_loss",) * 2]:
        logged = {row["step"]: row[theirs] for row in job.told if theirs in row}
        assert logged
        assert {one.step: one.values[ours] for one in lines if ours in one.values} == pytest.approx(logged, rel=1e-3)


def test_an_open_run_is_joined_and_the_weights_are_unchanged(case):
    assert len(case("open run").steps) == 10
    assert case("open run").told == case("unobserved").told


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
    job = case("stop in evaluation")
    assert job.told == [3, ["step3"]]
    assert (job.summary["status"], job.summary["batches"]["validation"]) == ("stopped", 1)


def test_sigterm_leaves_a_checkpoint_and_exit_status_143(case):
    job = case("sigterm", expect=143)
    assert (job.summary["status"], job.summary["steps"]) == ("stopped", 4)
    assert (job.folder / "saved" / "step4" / "optimizer.pt").exists()


def test_an_error_of_ours_costs_one_warning(case):
    job = case("our error")
    assert job.told == case("unobserved").told
    assert job.stderr.count("TypeError") == 1
    assert [error["plugin"] for error in job.summary["plugin_errors"]] == ["transformers"]


def test_two_ranks_import_it_inside_a_run_and_stop_together(jobs):
    script = """
def at(step):
    if run.rank == 1:
        time.sleep(0.1)
        stop_at(12)(step)
with fkat_core.Run(plugins="transformers,saver,dpsync", local_plugins={"saver": Saver}) as run:
    trainer = make(at, rows=400, ddp_backend="gloo")
    trainer.train()
print(trainer.state.global_step)
"""
    (step,) = {int(job.stdout.split()[-1]) for job in jobs.run_ranks(2, PARTS + script)}
    summary = jobs.summary()
    assert (summary["status"], summary["steps"], summary["plugin_errors"]) == ("stopped", step, [])
    assert {"rng_state_0.pth", "rng_state_1.pth"} <= {path.name for path in jobs.folder.glob(f"saved/step{step}/*")}
    assert [(finding["rank"], finding["phase"]) for finding in summary["findings"]] == [(1, "forward")]


def test_fkat_run_on_an_unchanged_script(jobs):
    script = PARTS.replace("from harness.tiny import fingerprint", "") + "make().train()"
    jobs.fkat("run", jobs.write(script), FKAT_PLUGINS="none")
    assert (jobs.summary()["status"], jobs.summary()["steps"], jobs.summary()["batches"]["train"]) == (
        "finished",
        10,
        10,
    )
