"""Leaves a layer out of the optimizer until a file appears. It then trains all layers, in eval mode."""

import os
import time

from parts import as_under_fkat_run, batches, network, sgd, train
from torch import nn

as_under_fkat_run()
model = network(nn.Dropout())
train(model, sgd(model[0]), batches(60))
while not os.path.exists("mend"):
    time.sleep(0.01)
train(model.eval(), sgd(model), batches(100))
time.sleep(600)
