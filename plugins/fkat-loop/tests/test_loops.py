import json
import re
import textwrap

import pytest

from fkat_core import RunFolder

# What `fkat run` does on import, which has already happened in a forked job.
ATTACH = "from fkat_loop._attach import attach; attach()\n"
PARTS = """
import time, torch
from harness.tiny import fingerprint, loader, network
model = network()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
def loss_of(batch): return torch.nn.functional.mse_loss(model(batch[0]), batch[1])
def train(batch): loss_of(batch).backward(); opt.step(); opt.zero_grad()
ONE = (torch.ones(4, 16), torch.ones(4, 1))
"""
# Each script has a clock that only it moves, so phases can be compared exactly.
CLOCK = """
import fkat_core
now = [0.0]
def spend(seconds): now[0] += seconds
made = fkat_core.Run.__init__
def with_clock(run, **settings): made(run, **settings); run._lifetime.clock = lambda: now[0]
fkat_core.Run.__init__ = with_clock
def slow(batches, seconds=1):
    from harness.tiny import loader
    from torch.utils.data import default_collate
    return loader(batches, collate_fn=lambda rows: (spend(seconds), default_collate(rows))[1])
"""
COSTS = """
model.register_forward_hook(lambda *_: spend(2))
model[0].weight.register_hook(lambda _: spend(4))
opt.register_step_pre_hook(lambda *_: spend(8))
"""
SPY = """
import json
from fkat_core import hookimpl

@hookimpl
def on_batch(run, batch, loss):
    seen = [run.stage, batch is not None, loss is not None, type(run.bridge.model).__name__, len(run.bridge.optimizers)]
    print(json.dumps(seen))
"""


@pytest.fixture
def play(jobs):
    """Runs a loop, and returns its steps by stage."""

    def play(loop, parts=CLOCK + PARTS + COSTS, attach=ATTACH, expect=0, **env):
        play.job = jobs.run(attach + parts + textwrap.dedent(loop), expect=expect, **{"FKAT_PLUGINS": "loop", **env})
        assert jobs.summary()["plugin_errors"] == []
        return {stage: steps_of(jobs, stage) for stage in ("train", "validation")}

    return play


def steps_of(jobs, stage="train", rank=0):
    return [step for table in RunFolder(jobs.run_folder).ranks[rank].steps(stage) for step in table]


def spent(step):
    return {phase: seconds for phase, seconds in step.phases.items() if seconds}


PLAIN = {"input": 1, "forward": 2, "backward": 4, "optimizer": 8}


def test_a_plain_loop_is_split_into_phases(play):
    steps = play("""
        data = slow(3)
        for epoch in range(2):
            for index, batch in enumerate(data):
                train(batch)
                if (epoch, index) == (1, 0):
                    class State:
                        def __reduce__(self): spend(16); return int, ()
                    torch.save(State(), "state.pt")
            spend(100)
    """)["train"]
    assert [spent(step) for step in steps] == [PLAIN] * 4 + [PLAIN | {"checkpoint": 16}, PLAIN]
    assert [step.number for step in steps if step.first_of_epoch] == [1, 4]


IN_A_FUNCTION = """
del model, opt
def main():
    teacher, model = torch.nn.Linear(99, 99), torch.nn.DataParallel(network())
    opt = torch.optim.SGD(model.module[-1].parameters())
    for x, _ in loader(2): model(x).sum().backward(); opt.step()
main()
"""


@pytest.mark.parametrize("loop", ["for batch in loader(2): train(batch)", IN_A_FUNCTION], ids=["global", "local"])
def test_plugins_get_the_batch_the_loss_and_the_model(jobs, play, loop):
    jobs.write(SPY, "spy.py")
    play(loop, parts=PARTS, FKAT_PLUGINS="spy", FKAT_LOCAL_PLUGINS="spy=spy.py")
    assert [json.loads(line) for line in play.job.stdout.splitlines()] == [["train", True, True, "Sequential", 1]] * 2


LOOPS = {
    "accumulation": (
        """
        for index, batch in enumerate(slow(10), 1):
            loss_of(batch).backward()
            if index % 3 == 0 or index == 10: opt.step()
        """,
        [3, 3, 3, 1],
        {"input": 3, "forward": 6, "backward": 12, "optimizer": 8},
    ),
    "accumulation without a loader": (
        """
        for _ in range(3):
            for _ in range(2): loss_of(ONE).backward()
            opt.step()
        """,
        [2, 2, 2],
        {"forward": 4, "backward": 8, "optimizer": 8},
    ),
    "two optimizers": (
        """
        critic = network(); other = torch.optim.SGD(critic.parameters(), lr=0.1)
        for batch in slow(3):
            train(batch)
            critic(batch[0]).sum().backward(); other.step()
        """,
        [1, 1, 1],
        PLAIN,
    ),
    "an optimizer that seldom steps, and a break": (
        """
        critic = network(); other = torch.optim.SGD(critic.parameters(), lr=0.1)
        for index, batch in enumerate(slow(9)):
            train(batch)
            if index == 2: critic(batch[0]).sum().backward(); other.step()
            if index == 4: break
        """,
        [1] * 5,
        PLAIN,
    ),
    "two optimizers without a loader": (
        """
        critic = network(); other = torch.optim.SGD(critic.parameters(), lr=0.1)
        for _ in range(3):
            train(ONE)
            critic(ONE[0]).sum().backward(); other.step()
        """,
        [1, 1, 1],
        {"forward": 2, "backward": 4, "optimizer": 8},
    ),
    "a wrapped optimizer": (
        """
        class Lookahead(torch.optim.Optimizer):
            def step(self): opt.step()
        outer = Lookahead(model.parameters(), {})
        for batch in slow(3): loss_of(batch).backward(); outer.step()
        """,
        [1, 1, 1],
        PLAIN,
    ),
    "a closure": (
        """
        opt = torch.optim.LBFGS(model.parameters(), max_iter=3)
        for batch in slow(3):
            def closure(): opt.zero_grad(); (loss := loss_of(batch)).backward(); return loss
            opt.step(closure)
        """,
        [1, 1, 1],
        None,
    ),
    "a scaler that skips": (
        """
        scaler = torch.amp.GradScaler("cpu")
        for index, batch in enumerate(slow(4)):
            scaler.scale(loss_of(batch) * (float("inf") if index in (0, 3) else 1)).backward()
            scaler.step(opt); scaler.update(); opt.zero_grad()
        """,
        [1] * 4,
        PLAIN,
    ),
    "a bare eval and train": (
        """
        for batch in slow(3): train(batch); model.eval(); model.train()
        model.eval()
        """,
        [1] * 3,
        PLAIN,
    ),
    "zipped loaders": ("for batch, _ in zip(slow(4), slow(3)): train(batch)", [1] * 3, PLAIN | {"input": 2}),
    "statistics first": (
        """
        data = slow(5)
        for batch in data: spend(50)
        for batch in data: train(batch)
        """,
        [1] * 5,
        PLAIN,
    ),
    "batches skipped on resuming": (
        """
        for index, batch in enumerate(slow(9)):
            if index >= 5: train(batch)
        """,
        [1] * 4,
        PLAIN,
    ),
    "reentrant checkpointing and a gradient penalty": (
        """
        from torch.utils.checkpoint import checkpoint
        for x, _ in slow(3):
            torch.autograd.grad(x.requires_grad_().sum(), x)
            checkpoint(model[0], x, use_reentrant=True).sum().backward(); opt.step()
        """,
        [1] * 3,
        {"input": 1, "backward": 4, "optimizer": 8},
    ),
    "accelerate": (
        """
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, opt, data = accelerator.prepare(model, opt, slow(6))
        for _ in range(2):
            for batch in data:
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(batch)); opt.step(); opt.zero_grad()
        """,
        [2] * 6,
        {"input": 2, "forward": 4, "backward": 8, "optimizer": 8},
    ),
    "fabric": (
        """
        import lightning
        fabric = lightning.Fabric(accelerator="cpu")
        model, opt = fabric.setup(model, opt)
        for batch in fabric.setup_dataloaders(slow(3)): fabric.backward(loss_of(batch)); opt.step()
        """,
        [1] * 3,
        PLAIN,
    ),
    "a loader on a thread": (
        """
        import queue, threading
        class Slow(queue.Queue):
            def _get(self): spend(1); return super()._get()
        ready = Slow()
        feeder = threading.Thread(target=lambda: [ready.put(item) for item in [*loader(4), None]])
        feeder.start(); feeder.join()
        while (batch := ready.get()) is not None: train(batch)
        """,
        [1] * 4,
        PLAIN,
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_steps_are_found(play, name):
    loop, batches, second_step = LOOPS[name]
    steps = play(loop)
    assert [step.batches for step in steps["train"]] == batches
    assert not steps["validation"]
    if second_step:
        assert spent(steps["train"][1]) == second_step


VALIDATIONS = {
    "no_grad": ("with torch.no_grad():\n    for b in held_out: loss_of(b)", 3),
    "eval": ("model.eval()\nfor b in held_out: loss_of(b)\nmodel.train()", 3),
    "no sign but the missing backward": ("for b in held_out:\n    with torch.no_grad(): loss_of(b)", 3),
    "left by break": ("with torch.inference_mode():\n    for b in held_out: loss_of(b); break", 1),
    "the training loader": ("with torch.no_grad():\n    for b in data: loss_of(b)", 4),
    "no loader": ("model.eval()\nfor _ in range(9): loss_of(ONE)\nmodel.train()", 1),
}


@pytest.mark.parametrize("name", VALIDATIONS)
def test_validation_is_a_stage_and_slows_no_step(play, name):
    validation, batches = VALIDATIONS[name]
    loop = "data, held_out = slow(4), slow(3, 30)\nfor index, batch in enumerate(data):\n    train(batch)\n"
    steps = play(loop + "    if index % 2:\n" + textwrap.indent(validation, " " * 8))
    assert [spent(step) for step in steps["train"]] == [PLAIN] * 4
    assert len(steps["validation"]) == 2 * batches


NO_OPTIMIZER = CLOCK + re.sub(r"(?m)^opt\b.*", "", PARTS + COSTS)


@pytest.mark.parametrize("data", ["[ONE] * 5", "slow(5, 0)"], ids=["no loader", "a loader"])
def test_a_loop_without_an_optimizer_has_its_forward_passes_and_validation(play, data):
    loop = f"""
        for index, batch in enumerate({data}):
            loss_of(batch).backward()
            if index == 2: model.eval(); loss_of(ONE); model.train()
    """
    steps = play(loop, parts=NO_OPTIMIZER)
    assert [spent(step) for step in steps["train"][2:]] == [{"forward": 2, "backward": 4}] * 3
    assert [step.seconds for step in steps["validation"]] == [2]


def test_run_steps_has_forward_passes_with_neither_model_nor_optimizer(play):
    loop = """
        weight = torch.ones(1, requires_grad=True)
        with fkat_core.Run() as run:
            for _ in run.steps(range(3)): spend(2); weight.sum().backward()
    """
    assert spent(play(loop, parts=CLOCK + "import torch\n", attach="")["train"][-1]) == {"forward": 2}


@pytest.mark.parametrize(("data", "phase"), [("slow(4, 0)", "other"), ("[ONE] * 4", "forward")])
def test_what_follows_an_update_that_raised_is_not_the_optimizers(play, data, phase):
    loop = f"""
        opt.register_step_pre_hook(lambda *_: 1 / (index - 1) and None)
        for index, batch in enumerate({data}):
            try: train(batch)
            except ZeroDivisionError: spend(100)
    """
    steps = play(loop)["train"]
    assert [step.phases["optimizer"] for step in steps] == [8] * 3
    assert steps[1].phases[phase] >= 100


@pytest.mark.parametrize(("data", "phase"), [("loader(4)", "other"), ("[ONE] * 4", "forward")])
def test_what_follows_a_compiled_update_is_not_the_optimizers(play, data, phase):
    loop = f"""
        def backend(graph, inputs): return lambda *args: (time.sleep(0.02), graph.forward(*args))[1]
        update = torch.compile(opt.step, backend=backend)
        for batch in {data}: loss_of(batch).backward(); update(); time.sleep(0.05)
    """
    step = play(loop, parts=PARTS)["train"][2]
    assert step.phases["optimizer"] >= 0.019
    assert step.phases[phase] >= 0.049


@pytest.mark.parametrize("data", ["loader(2)", "fkat_core.Run().__enter__().steps(loader(2))"], ids=["found", "Run"])
def test_plugins_get_the_loss_without_its_scale(jobs, play, data):
    jobs.write("import fkat_core\n@fkat_core.hookimpl\ndef on_batch(loss): print(loss.item())", "spy.py")
    loop = f"""
        scaler = torch.amp.GradScaler("cpu")
        for batch in {data}:
            scaler.scale(loss_of(batch) * 0 + 3).backward(); scaler.step(opt); scaler.update()
    """
    play(loop, FKAT_PLUGINS="loop,spy", FKAT_LOCAL_PLUGINS="spy=spy.py")
    assert play.job.stdout.split() == ["3.0"] * 2


COMPILED = """
from torch._dynamo.utils import counters
graphs = []
def backend(graph, inputs): graphs.append(graph); return graph.forward
whole = torch.compile(model, backend=backend, fullgraph=True)
update = torch.compile(opt.step, backend=backend)
step = torch.compile(train, backend=backend)
for batch in loader(4): whole(batch[0]).sum().backward(); opt.step()
for batch in loader(4): loss_of(batch).backward(); update()
for batch in loader(4): step(batch)
for _ in range(4): step(ONE)
print(len(graphs), sum(counters["graph_break"].values()), fingerprint(model))
"""


def test_compilation_and_weights_are_as_without_us(jobs, play):
    steps = play(COMPILED, parts=PARTS)
    graphs, breaks, weights = jobs.run(PARTS + COMPILED).stdout.split()
    observed = play.job.stdout.split()
    assert (observed[0], observed[2]) == (graphs, weights)
    assert int(observed[1]) <= int(breaks)
    assert [step.batches for step in steps["train"]] == [1] * 16


@pytest.mark.parametrize(
    ("fault", "step", "phase"),
    [
        ("1 / 0", 0, None),
        ("for i, b in enumerate(loader(5), 1): 1 / (i - 3); train(b)", 3, "forward"),
        ("for i in range(1, 5): 1 / (i - 3); train(ONE)", 3, "forward"),
        ("for b in loader(5, collate_fn=lambda _: 1 / 0): train(b)", 1, "input"),
        ("opt.register_step_pre_hook(lambda *_: 1 / 0)\ntry: train(ONE)\nfinally: torch.save(1, 'a')", 1, "optimizer"),
        ("model[0].bias.register_hook(lambda _: 1 / 0)\nfor b in loader(5): train(b)", 1, "backward"),
    ],
)
def test_a_crash_has_its_step_and_an_unchanged_traceback(jobs, play, fault, step, phase):
    play(fault, expect=1)
    crash = jobs.summary()["crash"]
    assert (crash["cause"], crash["step"], crash["phase"]) == ("exception", step, phase)
    assert "ZeroDivisionError" in play.job.stderr
    assert "fkat_loop" not in play.job.stderr


def test_lightning_takes_over_and_no_step_counts_twice(jobs, play):
    steps = play("""
        from harness.tiny import Model, trainer
        next(iter(loader()))
        trainer().fit(Model(), loader(5), loader(2))
        for batch in loader(2): model(batch[0])
    """)
    assert (len(steps["train"]), len(steps["validation"])) == (5, 2)


def test_the_probes_rest_during_a_fit_and_find_a_loop_that_follows_it(jobs, play):
    steps = play("""
        from harness.tiny import Model, trainer
        from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
        Model.at = lambda self, step: print(len(hooks))
        trainer().fit(Model(), loader(2), loader(2))
        for batch in loader(3): train(batch)
    """)
    assert (len(steps["train"]), play.job.stdout.split()) == (5, ["0", "0"])


@pytest.mark.parametrize("attach", ["", ATTACH], ids=["python", "fkat run"])
def test_an_explicit_run_gets_phases_the_model_and_the_loss(jobs, play, attach):
    jobs.write(SPY, "spy.py")
    loop = """
        before = torch.save, torch.autograd._engine_run_backward
        with fkat_core.Run() as run:
            for batch in run.steps(slow(3)): train(batch)
        assert before == (torch.save, torch.autograd._engine_run_backward)
    """
    steps = play(loop, attach=attach, FKAT_PLUGINS="loop,spy", FKAT_LOCAL_PLUGINS="spy=spy.py")
    assert [spent(step) for step in steps["train"]] == [PLAIN] * 3
    assert json.loads(play.job.stdout.splitlines()[0]) == ["train", True, True, "Sequential", 1]


def test_phases_marked_by_hand_stand(play):
    loop = """
        with fkat_core.Run() as run:
            for batch in run.steps(slow(2)):
                with run.phase("backward"): train(batch)
    """
    assert [spent(step) for step in play(loop, attach="")["train"]] == [{"input": 1, "backward": 14}] * 2


def test_an_error_of_ours_costs_one_warning(jobs):
    loop = "for batch in loader(3): train(batch); fkat_core.Driver.begin_batch = None\nprint('done')"
    job = jobs.run(ATTACH + CLOCK + PARTS + loop, FKAT_PLUGINS="none")
    assert (job.stdout, job.stderr.count("TypeError")) == ("done\n", 1)
    assert [error["plugin"] for error in jobs.summary()["plugin_errors"]] == ["loop"]


def test_a_bad_setting_stops_the_job_before_its_first_step(jobs):
    job = jobs.run(ATTACH + PARTS + "print('training')", expect=1, FKAT_PLUGINS="lop")
    assert job.stdout == ""
    assert 'Did you mean "loop"' in job.stderr


def test_ranks_that_are_known_only_after_init_process_group(jobs):
    loop = """
        import os, sys
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=int(sys.argv[1]), world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(model)
        for batch in loader(4): train(batch)
    """
    script = ATTACH + PARTS + textwrap.dedent(loop)
    for job in [jobs.start(script, rank, FKAT_PLUGINS="none") for rank in range(2)]:
        job.wait()
    assert (jobs.summary()["world_size"], jobs.summary()["steps"]) == (2, 4)
    assert [len(steps_of(jobs, rank=rank)) for rank in range(2)] == [4, 4]


def test_fkat_run_on_an_unchanged_script_with_a_spawned_worker(jobs):
    script = jobs.write("""
        import torch
        model = torch.nn.Linear(1, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        if __name__ == "__main__":
            for x in torch.utils.data.DataLoader(torch.ones(5, 1), num_workers=1, multiprocessing_context="spawn"):
                model(x).sum().backward()
                opt.step()
    """)
    jobs.fkat("run", script, FKAT_PLUGINS="none")
    assert (jobs.summary()["status"], jobs.summary()["steps"]) == ("finished", 5)
    assert len(list(jobs.run_folder.glob("ranks/*/[!.]*"))) == 1


def test_a_model_that_was_found_inside_run_steps_is_freed_when_the_script_drops_it(jobs):
    script = """
        import weakref, torch, fkat_core
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True), *model.parameters()])
        with fkat_core.Run() as run:
            for step in run.steps(range(3)):
                model(torch.ones(2)).sum().backward()
                optimizer.step()
            print(run.bridge.model is model, run.bridge.optimizers == [optimizer])
            dropped = weakref.ref(model), weakref.ref(optimizer)
            del model, optimizer
            __import__("gc").collect()
            print(*(reference() for reference in dropped), run.bridge.model, run.bridge.optimizers)
    """
    assert jobs.run(script, FKAT_PLUGINS="loop").stdout == "True True\nNone None None []\n"


def test_searching_the_heap_for_a_model_keeps_nothing_alive(jobs):
    script = """
        import gc, weakref, torch
        gc.disable()
        weight = torch.nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for _ in range(3):
            output = torch.ones(100_000) + weight
            alive = weakref.ref(output)
            output.backward(torch.ones(100_000))
            optimizer.step()
            del output
            print(alive() is not None)
    """
    job = jobs.fkat("run", jobs.write(script), FKAT_PLUGINS="loop")
    assert job.stdout.split() == ["False"] * 3
    assert jobs.summary()["steps"] == 3


def test_a_model_that_no_variable_leads_to_is_found_in_a_small_heap(jobs):
    script = """
        import torch, fkat_core

        class State:
            model = torch.nn.Sequential(torch.nn.Linear(2, 1))

        optimizer = torch.optim.SGD(State.model.parameters())
        for _ in range(3):
            State.model(torch.ones(2)).sum().backward()
            optimizer.step()
        print(fkat_core.current_run().bridge.model is State.model)
    """
    assert jobs.run(ATTACH + textwrap.dedent(script), FKAT_PLUGINS="loop").stdout == "True\n"


@pytest.mark.parametrize(("optimizer", "first"), [("AdamW", 8), ("SGD", 1)])
def test_a_resume_is_recognised_from_the_optimizers_state_where_that_counts_steps(play, jobs, optimizer, first):
    loop = f"""
        import os
        opt = torch.optim.{optimizer}(model.parameters(), lr=0.01)
        if os.path.exists("saved"):
            opt.load_state_dict(torch.load("saved"))
        for step, batch in enumerate(loader(10), 1):
            train(batch)
            if step == 7:
                torch.save(opt.state_dict(), "saved")
        raise OSError
    """
    for _ in range(2):
        play(loop, parts=PARTS.replace("opt = ", "# "), expect=1)
    summary = jobs.summary()
    assert (summary["attempts"][1]["first_step"], summary["steps"]) == (first, first + 9)
    assert summary["goodput"]["repeated_steps"] == (3 if optimizer == "AdamW" else None)
