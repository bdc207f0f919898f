"""Loops of many shapes. The first argument names one, and the others are passed to it.

On the job's own clock a fetch takes 1 s, a forward pass 2 s, a backward pass 4 s and an update 8 s.
"""

import argparse
import os
import queue
import threading
import time

import clock
import torch
from clock import spend
from torch._dynamo.utils import counters
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

import fkat_core
from fkat_loop._attach import attach
from harness.tiny import Model, fingerprint, loader, network, trainer

parser = argparse.ArgumentParser()
parser.add_argument("loop")
parser.add_argument("arguments", nargs="*")
for flag in ("--unattached", "--real-time", "--no-model", "--no-optimizer"):
    parser.add_argument(flag, action="store_true")
options = parser.parse_args()

if not options.unattached:
    attach()  # as `fkat run` does on import, which has already happened in a forked job
if not options.real_time:
    clock.give_it_to_runs()
model = None if options.no_model else network()
opt = None if options.no_model or options.no_optimizer else torch.optim.SGD(model.parameters(), lr=0.01)
if model is not None and not options.real_time:
    model.register_forward_hook(lambda *_: spend(2))
    model[0].weight.register_hook(lambda _: spend(4))
    if opt is not None:
        opt.register_step_pre_hook(lambda *_: spend(8))

ONE = (torch.ones(4, 16), torch.ones(4, 1))


def loss_of(batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


def train(batch):
    loss_of(batch).backward()
    opt.step()
    opt.zero_grad()


def slow(batches, seconds=1):
    def collate(rows):
        spend(seconds)
        return default_collate(rows)

    return loader(batches, collate_fn=collate)


def batches_from(source, count):
    return loader(count) if source == "a loader" else [ONE] * count


def fail(*_):
    raise ZeroDivisionError


# Steps


def plain(batches):
    for batch in loader(int(batches)):
        train(batch)


def two_epochs_and_a_checkpoint():
    class State:
        def __reduce__(self):
            spend(16)
            return int, ()

    data = slow(3)
    for epoch in range(2):
        for index, batch in enumerate(data):
            train(batch)
            if (epoch, index) == (1, 0):
                torch.save(State(), "state.pt")
        spend(100)


def with_local_variables():
    global model, opt
    del model, opt
    teacher = torch.nn.Linear(99, 99)  # noqa: F841 (it is larger, and must not be taken for the model)
    student = torch.nn.DataParallel(network())
    optimizer = torch.optim.SGD(student.module[-1].parameters())
    for x, _ in loader(2):
        student(x).sum().backward()
        optimizer.step()


def accumulation():
    for index, batch in enumerate(slow(10), 1):
        loss_of(batch).backward()
        if index % 3 == 0 or index == 10:
            opt.step()


def accumulation_without_a_loader():
    for _ in range(3):
        for _ in range(2):
            loss_of(ONE).backward()
        opt.step()


def two_optimizers(source="a loader"):
    critic = network()
    other = torch.optim.SGD(critic.parameters(), lr=0.1)
    for batch in slow(3) if source == "a loader" else [ONE] * 3:
        train(batch)
        critic(batch[0]).sum().backward()
        other.step()


def two_optimizers_without_a_loader():
    two_optimizers("no loader")


def an_optimizer_that_seldom_steps_and_a_break():
    critic = network()
    other = torch.optim.SGD(critic.parameters(), lr=0.1)
    for index, batch in enumerate(slow(9)):
        train(batch)
        if index == 2:
            critic(batch[0]).sum().backward()
            other.step()
        if index == 4:
            break


def a_wrapped_optimizer():
    class Lookahead(torch.optim.Optimizer):
        def step(self):
            opt.step()

    outer = Lookahead(model.parameters(), {})
    for batch in slow(3):
        loss_of(batch).backward()
        outer.step()


def a_closure():
    global opt
    opt = torch.optim.LBFGS(model.parameters(), max_iter=3)
    for batch in slow(3):

        def closure(batch=batch):
            opt.zero_grad()
            loss = loss_of(batch)
            loss.backward()
            return loss

        opt.step(closure)


def a_scaler_that_skips():
    scaler = torch.amp.GradScaler("cpu")
    for index, batch in enumerate(slow(4)):
        factor = float("inf") if index in (0, 3) else 1
        scaler.scale(loss_of(batch) * factor).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()


def a_bare_eval_and_train():
    for batch in slow(3):
        train(batch)
        model.eval()
        model.train()
    model.eval()


def zipped_loaders():
    for batch, _ in zip(slow(4), slow(3), strict=False):
        train(batch)


def statistics_first():
    data = slow(5)
    for _ in data:
        spend(50)
    for batch in data:
        train(batch)


def batches_skipped_on_resuming():
    for index, batch in enumerate(slow(9)):
        if index >= 5:
            train(batch)


def reentrant_checkpointing_and_a_gradient_penalty():
    for x, _ in slow(3):
        torch.autograd.grad(x.requires_grad_().sum(), x)
        checkpoint(model[0], x, use_reentrant=True).sum().backward()
        opt.step()


def accelerate():
    from accelerate import Accelerator

    global model, opt
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, opt, data = accelerator.prepare(model, opt, slow(6))
    for _ in range(2):
        for batch in data:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(batch))
                opt.step()
                opt.zero_grad()


def fabric():
    from lightning import Fabric

    global model, opt
    fabric = Fabric(accelerator="cpu")
    model, opt = fabric.setup(model, opt)
    for batch in fabric.setup_dataloaders(slow(3)):
        fabric.backward(loss_of(batch))
        opt.step()


def a_loader_on_a_thread():
    class Slow(queue.Queue):
        def _get(self):
            spend(1)
            return super()._get()

    def feed():
        for item in [*loader(4), None]:
            ready.put(item)

    ready = Slow()
    feeder = threading.Thread(target=feed)
    feeder.start()
    feeder.join()
    while (batch := ready.get()) is not None:
        train(batch)


# Validations


def validated(how):
    data = slow(4)
    held_out = slow(3, 30)
    for index, batch in enumerate(data):
        train(batch)
        if index % 2:
            globals()[how](data if how == "on_the_training_loader" else held_out)


def under_no_grad(data):
    with torch.no_grad():
        for batch in data:
            loss_of(batch)


on_the_training_loader = under_no_grad


def in_eval_mode(data):
    model.eval()
    for batch in data:
        loss_of(batch)
    model.train()


def with_no_sign_but_the_missing_backward(data):
    for batch in data:
        with torch.no_grad():
            loss_of(batch)


def left_by_break(data):
    with torch.inference_mode():
        for batch in data:
            loss_of(batch)
            break


def with_no_loader(_):
    in_eval_mode([ONE] * 9)


def validated_without_an_optimizer(source):
    for index, batch in enumerate(batches_from(source, 5)):
        loss_of(batch).backward()
        if index == 2:
            in_eval_mode([ONE])


# Updates


def an_update_that_raises(source):
    def fail_in_the_second_step(*_):
        if index == 1:
            fail()

    opt.register_step_pre_hook(fail_in_the_second_step)
    for index, batch in enumerate(batches_from(source, 4)):  # noqa: B007 (the hook reads it)
        try:
            train(batch)
        except ZeroDivisionError:
            spend(100)


def a_compiled_update(source):
    def backend(graph, inputs):
        def slowly(*args):
            time.sleep(0.02)
            return graph.forward(*args)

        return slowly

    update = torch.compile(opt.step, backend=backend)
    for batch in batches_from(source, 4):
        loss_of(batch).backward()
        update()
        time.sleep(0.05)


def a_scaled_loss_of_three(steps):
    scaler = torch.amp.GradScaler("cpu")
    for batch in loader(2) if steps == "found" else fkat_core.Run().__enter__().steps(loader(2)):
        scaler.scale(loss_of(batch) * 0 + 3).backward()
        scaler.step(opt)
        scaler.update()


def compiled_in_every_way():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    whole = torch.compile(model, backend=backend, fullgraph=True)
    update = torch.compile(opt.step, backend=backend)
    step = torch.compile(train, backend=backend)
    for batch in loader(4):
        whole(batch[0]).sum().backward()
        opt.step()
    for batch in loader(4):
        loss_of(batch).backward()
        update()
    for batch in loader(4):
        step(batch)
    for _ in range(4):
        step(ONE)
    print(len(graphs), sum(counters["graph_break"].values()), fingerprint(model))


def resumed_if_saved(optimizer):
    global opt
    opt = getattr(torch.optim, optimizer)(model.parameters(), lr=0.01)
    if os.path.exists("saved"):
        opt.load_state_dict(torch.load("saved"))
    for step, batch in enumerate(loader(10), 1):
        train(batch)
        if step == 7:
            torch.save(opt.state_dict(), "saved")
    raise OSError


def resumed_with_a_delayed_actor():
    """Its first optimizer has stepped half as often as its second, and has many weights."""
    global opt
    actor = torch.optim.Adam([torch.zeros(1, requires_grad=True) for _ in range(40)])
    opt = torch.optim.Adam(model.parameters())
    for optimizer, steps in ((actor, 50.0), (opt, 100.0)):
        for weight in optimizer.param_groups[0]["params"]:
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": torch.tensor(steps), **moments}
    for batch in loader(4):
        train(batch)


# Faults


def fail_in_the_third_step(source):
    for step, batch in enumerate(batches_from(source, 5), 1):
        if step == 3:
            fail()
        train(batch)


def fail_in_the_loader():
    for batch in loader(5, collate_fn=fail):
        train(batch)


def fail_in_the_update_and_save():
    opt.register_step_pre_hook(fail)
    try:
        train(ONE)
    finally:
        torch.save(1, "a")


def fail_in_the_backward_pass():
    model[0].bias.register_hook(fail)
    plain(5)


def break_the_driver():
    for batch in loader(3):
        train(batch)
        fkat_core.Driver.begin_batch = None
    print("done")


def announce_training():
    print("training")


# Other bridges, and ranks


def a_fit_between_loaders():
    next(iter(loader()))
    trainer().fit(Model(), loader(5), loader(2))
    for batch in loader(2):
        model(batch[0])


def a_fit_and_then_a_loop():
    Model.at = lambda self, step: print(len(_global_optimizer_pre_hooks))
    trainer().fit(Model(), loader(2), loader(2))
    plain(3)


def an_explicit_run():
    before = torch.save, torch.autograd._engine_run_backward
    with fkat_core.Run() as run:
        for batch in run.steps(slow(3)):
            train(batch)
    assert before == (torch.save, torch.autograd._engine_run_backward)


def an_explicit_run_of_a_bare_weight():
    weight = torch.ones(1, requires_grad=True)
    with fkat_core.Run() as run:
        for _ in run.steps(range(3)):
            spend(2)
            weight.sum().backward()


def phases_marked_by_hand():
    with fkat_core.Run() as run:
        for batch in run.steps(slow(2)):
            with run.phase("backward"):
                train(batch)


def one_of_two_ranks(rank):
    global model
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=int(rank), world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(model)
    plain(4)


globals()[options.loop](*options.arguments)
