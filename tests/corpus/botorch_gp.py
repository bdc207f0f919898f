"""BoTorch: SciPy's L-BFGS-B fits a Gaussian process. torch gives the gradients, and no torch optimizer is made."""

import torch
from botorch.models import SingleTaskGP
from botorch.optim.fit import fit_gpytorch_mll_scipy
from botorch.test_functions import Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood

from corpus.support.truth import at_steps, state_truth

torch.manual_seed(0)
objective = Hartmann(dim=6)
points = torch.rand(900, 6, dtype=torch.float64)
values = objective(points) + 0.02 * torch.randn(len(points))
model = SingleTaskGP(points, values.unsqueeze(1))
likelihood = ExactMarginalLogLikelihood(model.likelihood, model).train()
losses = {}


def report(parameters, progress):
    """SciPy gives the loss that an iteration ends with, which is that of the next step."""
    losses[progress.step + 1] = progress.fval
    print(f"iteration {progress.step}: loss {progress.fval:.4f}")


result = fit_gpytorch_mll_scipy(likelihood, callback=report)

new_points = torch.rand(256, 6, dtype=torch.float64)
with torch.no_grad():
    errors = model.posterior(new_points).mean.squeeze(1) - objective(new_points)
state_truth(steps=result.step, losses={"loss": at_steps(losses)}, learned=errors.std() < values.std() / 2)
