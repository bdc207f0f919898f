"""Scripts that use Lightning's Trainer. The first argument names one, and the others are passed to it.

Each imports what it needs of fkat itself, since most are to show that no import is needed.
"""

import pickle
import signal
import sys
import threading
import time

import lightning
import torch

from harness.tiny import Model, loader, network, trainer


def all_stages():
    model = Model()
    fitter = trainer(max_epochs=2)
    fitter.fit(model, loader(3), loader(2))
    fitter.validate(model, loader(1))
    fitter.test(model, loader(4))
    fitter.predict(model, loader(2))


def accumulation():
    trainer(accumulate_grad_batches=3).fit(Model(), loader(10))


def accumulation_by_the_strategy():
    class LikeDeepSpeed(lightning.pytorch.strategies.SingleDeviceStrategy):
        handles_gradient_accumulation = True

    fitter = trainer(strategy=LikeDeepSpeed(), accumulate_grad_batches=4)
    fitter.fit(Model(), loader(40))
    assert fitter.global_step == 10


def probe_inside_a_fit():
    class Probe(lightning.Callback):
        def on_train_epoch_end(self, fitter, model):
            trainer().fit(Model(), loader(2))

    trainer(max_epochs=3, callbacks=[Probe()]).fit(Model(), loader(4))


def fit_and_save(model, batches):
    fitter = trainer()
    fitter.fit(model, loader(batches))
    fitter.save_checkpoint("a.ckpt")


def several_models():
    first = Model()
    trainer().fit(first, loader(2))
    trainer().fit(first, loader(1))
    wrapper = Model()
    wrapper.net = first.net
    trainer().fit(wrapper, loader(1))

    fitter = trainer()
    fitter.fit(Model(), loader(3))
    fitter.save_checkpoint("a.ckpt")
    trainer(max_epochs=2).fit(Model(), loader(3), ckpt_path="a.ckpt")

    frozen = torch.nn.Linear(16, 16).requires_grad_(False)
    for _ in range(2):
        model = Model()
        model.net = torch.nn.Sequential(frozen, model.net)
        trainer().fit(model, loader(5))


def two_optimizers_by_hand():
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

    fit_and_save(Two(), 3)
    trainer(max_epochs=2).fit(Two(), loader(3), ckpt_path="a.ckpt")


def a_new_trainer_and_a_resume():
    fit_and_save(Model(), 2)
    trainer().fit(Model(), loader(2))
    trainer(max_epochs=2).fit(Model(), loader(2), ckpt_path="a.ckpt")
    assert "Fkat" not in str(torch.load("a.ckpt")["callbacks"])


def tuned_first():
    from lightning.pytorch.tuner import Tuner

    model = Model()
    model.lr = 0.01
    fitter = trainer()
    Tuner(fitter).lr_find(model, loader(30), num_training=15)
    fitter.fit(model, loader(30))


def a_reused_callback():
    from fkat_lightning import FkatCallback

    reused = [FkatCallback()]
    for _ in range(2):
        fitter = trainer(callbacks=reused)
        fitter.fit(Model(), loader(2))
        assert fitter.callbacks == reused[:1]


def the_other_package():
    from fkat_lightning import FkatCallback

    # isort: split
    import pytorch_lightning as pl

    class Old(pl.LightningModule):
        training_step = Model.training_step
        configure_optimizers = Model.configure_optimizers
        at = Model.at
        loss = Model.loss

        def __init__(self):
            super().__init__()
            self.net = network()

    assert isinstance(FkatCallback(), pl.Callback)
    for callbacks in ([], [FkatCallback()]):
        pl.Trainer(max_epochs=1, logger=False, accelerator="cpu", callbacks=callbacks).fit(Old(), loader(2))


def a_loader_without_a_length():
    trainer(max_epochs=1).fit(Model(), (batch for batch in loader(5)))


def slow_in_every_phase():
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


def an_error_in_the_fourth_step():
    class Broken(Model):
        def at(self, step):
            if step == 4:
                raise ZeroDivisionError  # here

    trainer().fit(Broken(), loader())


def an_error_that_is_caught():
    class Broken(Model):
        def at(self, step):
            raise torch.OutOfMemoryError("try a smaller batch")

    try:
        trainer().fit(Broken(), loader())
    except torch.OutOfMemoryError:
        trainer().fit(Model(), loader(3))


def two_ranks(strategy):
    from fkat_lightning import FkatCallback

    callback = FkatCallback(plugins="memray", memray={"flamegraph": False})
    unpickled = pickle.loads(pickle.dumps(callback))
    trainer(strategy=strategy, devices=2, callbacks=[unpickled]).fit(Model(), loader(10))


def a_hundred_fits():
    import psutil

    from fkat_core.toolkit import own_threads
    from harness.jobs import wait_until

    def threads_and_handlers():
        wait_until(lambda: "fkat-reports" not in [thread.name for thread in own_threads()])
        threads = sorted(thread.name for thread in threading.enumerate())
        return threads, signal.getsignal(signal.SIGTERM), sys.getprofile()

    model = Model()
    for fit in range(100):
        trainer().fit(model, loader(2))
        if fit == 20:
            before = threads_and_handlers()
            descriptors = psutil.Process().num_fds()
    assert threads_and_handlers() == before, (threads_and_handlers(), before)
    assert psutil.Process().num_fds() < descriptors + 10  # background threads open files for a moment
    for module in model.modules():
        assert not module._forward_hooks
        assert not module._forward_pre_hooks
        assert not module._backward_hooks
    for parameter in model.parameters():
        assert not parameter._backward_hooks
        assert not parameter._post_accumulate_grad_hooks


def configured_in_yaml():
    import hydra
    import omegaconf

    callback = hydra.utils.instantiate(omegaconf.OmegaConf.load("hydra.yaml"))
    trainer(callbacks=[callback]).fit(Model(), loader())

    from lightning.pytorch.cli import LightningCLI

    del sys.argv[1:]  # or LightningCLI warns that it ignores them
    cli = LightningCLI(Model, args=["--config=cli.yaml"], run=False, save_config_callback=None)
    cli.trainer.fit(cli.model, loader())


def a_driver_that_fails_once(method):
    from fkat_core import Driver

    original = getattr(Driver, method)

    def fail_once(*_):
        setattr(Driver, method, original)
        raise AttributeError("renamed")

    setattr(Driver, method, fail_once)
    fitter = trainer(max_steps=5)
    fitter.fit(Model(), loader(9))
    print(fitter.global_step)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
