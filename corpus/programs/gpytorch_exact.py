"""GPyTorch: exact regression with its marginal likelihood, then prediction."""

import gpytorch
import torch
from common import LENGTH, training


class Regression(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=3))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


with training() as trained:
    x = torch.rand(600, 3)
    y = (6 * x).sin().sum(1) + 0.2 * torch.randn(600)
    model = Regression(x, y)
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(120 * LENGTH):
        optimizer.zero_grad()
        (-likelihood(model(x), y)).backward()
        optimizer.step()
    with torch.no_grad():
        print(model.eval()(torch.rand(5, 3)).variance)
    trained.append(model)
