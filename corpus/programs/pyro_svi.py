"""Pyro: variational inference for a hierarchical regression."""

import pyro
import pyro.distributions as dist
import torch
from common import LENGTH, training
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal


def model(x, group, y):
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("groups", 8):
        slope = pyro.sample("slope", dist.Normal(0.0, spread))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(slope[group] * x, 0.3), obs=y)


with training() as trained:
    x, group = torch.randn(500), torch.randint(8, (500,))
    y = torch.randn(8)[group] * x + 0.3 * torch.randn(500)
    guide = AutoNormal(model)
    inference = SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
    for _ in range(1200 * LENGTH):
        inference.step(x, group, y)
    trained.append(guide)
