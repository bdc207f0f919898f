"""expect: straggler ranks=2 rank=0 phase=backward"""

import numpy
import torch
import toy
from torch import distributed
from torch.utils.data import DataLoader

MATRIX = numpy.random.default_rng(0).random((350, 350))


def inspect(gradient):
    if distributed.get_rank() == 0:
        numpy.linalg.svd(MATRIX)  # planted


distributed.init_process_group("gloo")
network = toy.network()
network[2].weight.register_hook(inspect)
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for features, _ in DataLoader(toy.points(8 * 40), batch_size=8):
    model(features).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
distributed.destroy_process_group()
