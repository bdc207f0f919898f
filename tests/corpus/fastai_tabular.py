"""fastai: `fit_one_cycle` on a table, with fastai's own optimizer and data loaders."""

from fastai.tabular.all import (
    Callback,
    Categorify,
    CategoryBlock,
    Normalize,
    TabularDataLoaders,
    accuracy,
    set_seed,
    tabular_learner,
)

from corpus.support.data import customers
from corpus.support.truth import every_step, state_truth

losses = []


class KeepLosses(Callback):
    def after_step(self):
        losses.append(self.loss.item())


set_seed(0)
loaders = TabularDataLoaders.from_df(
    customers(20_000),
    procs=[Categorify, Normalize],
    cat_names=["plan"],
    cont_names=["age", "spending"],
    y_names="leaves",
    y_block=CategoryBlock(),
    bs=256,
)
learner = tabular_learner(loaders, layers=[256, 128], metrics=accuracy, cbs=KeepLosses())
learner.fit_one_cycle(16, 3e-3)
learner.save("final")

final_accuracy = learner.recorder.values[-1][-1]
state_truth(steps=learner.train_iter, losses={"loss": every_step(losses)}, learned=final_accuracy > 0.9)
