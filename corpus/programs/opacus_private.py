"""Opacus: private SGD with Poisson sampling and per-sample gradients."""

import torch
from common import LENGTH, training
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

with training() as trained:
    images, labels = torch.randn(2048, 1, 28, 28), torch.randint(10, (2048,))
    layers = [nn.Conv2d(1, 16, 8, 2, 3), nn.Tanh(), nn.Conv2d(16, 32, 4, 2), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1152, 32), nn.Tanh(), nn.Linear(32, 10))
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.05),
        data_loader=DataLoader(TensorDataset(images, labels), batch_size=64),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    for _ in range(6 * LENGTH):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    trained.append(model)
