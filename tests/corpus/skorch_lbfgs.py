"""skorch: L-BFGS with a line search on full batches, so that a step runs the model many times."""

import torch
from skorch import NeuralNetRegressor
from torch import nn

from corpus.support.truth import every_step, state_truth


def surface(points):
    return torch.sin(3 * points[:, :1]) * torch.cos(2 * points[:, 1:])


torch.manual_seed(0)
points = torch.rand(2048, 2) * 4 - 2
heights = surface(points) + 0.02 * torch.randn(len(points), 1)

regressor = NeuralNetRegressor(
    nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)),
    optimizer=torch.optim.LBFGS,
    optimizer__line_search_fn="strong_wolfe",
    optimizer__history_size=20,
    lr=1.0,
    batch_size=-1,
    max_epochs=100,
    train_split=None,
)
regressor.fit(points, heights)

new_points = torch.rand(512, 2) * 4 - 2
losses = [batch["train_loss"] for epoch in regressor.history for batch in epoch["batches"]]
state_truth(
    steps=sum(regressor.history[:, "train_batch_count"]),
    losses={"loss": every_step(losses)},
    learned=regressor.score(new_points, surface(new_points)) > 0.95,
)
