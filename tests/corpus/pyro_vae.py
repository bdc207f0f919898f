"""Pyro: stochastic variational inference for an autoencoder. Pyro keeps one optimizer for each parameter."""

import pyro
import torch
from pyro import distributions
from pyro.infer import SVI, Trace_ELBO
from torch import nn
from torch.utils.data import DataLoader

from corpus.support.data import digits
from corpus.support.truth import every_step, state_truth

CODE_SIZE = 8

pyro.set_rng_seed(0)
train_pixels, test_pixels, _, _ = digits()
train_pictures = torch.from_numpy(train_pixels).round()
test_pictures = torch.from_numpy(test_pixels).round()
encoder = nn.Sequential(nn.Linear(64, 256), nn.Softplus(), nn.Linear(256, 2 * CODE_SIZE))
decoder = nn.Sequential(nn.Linear(CODE_SIZE, 256), nn.Softplus(), nn.Linear(256, 64))


def model(pictures):
    pyro.module("decoder", decoder)
    with pyro.plate("pictures", len(pictures)):
        code = pyro.sample("code", distributions.Normal(torch.zeros(CODE_SIZE), 1).to_event(1))
        pyro.sample("pixels", distributions.Bernoulli(logits=decoder(code)).to_event(1), obs=pictures)


def guide(pictures):
    pyro.module("encoder", encoder)
    centre, log_spread = encoder(pictures).chunk(2, dim=1)
    with pyro.plate("pictures", len(pictures)):
        pyro.sample("code", distributions.Normal(centre, log_spread.exp()).to_event(1))


inference = SVI(model, guide, pyro.optim.Adam({"lr": 2e-3}), Trace_ELBO())
loader = DataLoader(train_pictures, batch_size=128, shuffle=True)
loss_before = inference.evaluate_loss(test_pictures)

losses = []
for epoch in range(1, 81):
    for batch in loader:
        losses.append(inference.step(batch))
    if epoch % 10 == 0:
        print(f"epoch {epoch}: loss {losses[-1]:.1f}, test loss {inference.evaluate_loss(test_pictures):.1f}")

state_truth(
    steps=len(losses),
    losses={"loss": every_step(losses)},
    learned=inference.evaluate_loss(test_pictures) < loss_before / 2,
)
