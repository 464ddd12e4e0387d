"""Running sums and updates that rounding swallows."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import findings_of, mark
from torch import nn


def in_place(steps=400):
    total = torch.zeros((), dtype=torch.bfloat16)
    for _ in range(steps):
        total += 1  # culprit


def rebound():
    total = torch.full((3,), 2000.0).half()
    for _ in range(100):
        total = torch.ones(3).half() + total  # culprit


def histogram():
    counts = torch.full((3,), 250.0).bfloat16()
    for _ in range(30):
        counts[torch.tensor([0, 2])] += 1  # culprit
        counts[1] += 16


def clock():
    now = torch.tensor(1.7e9)
    for _ in range(20):
        now += 0.5  # culprit


def moving_average():
    average, target = torch.ones(4).bfloat16(), torch.tensor([2.0, 0.5, 1.5, 0.7]).bfloat16()
    for _ in range(30):
        average.lerp_(target, 0.001)  # culprit


def moving_average_by_hand():
    average, target = torch.ones(4).bfloat16(), torch.tensor([2.0, -0.5, 1.5, 0.7]).bfloat16()
    for _ in range(30):
        average.copy_(0.999 * average + 0.001 * target)  # culprit


def moving_average_of_a_model():
    torch.manual_seed(0)
    model = nn.Linear(4, 4, bias=False).bfloat16()
    average, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(30):
        optimizer.zero_grad()
        (model(torch.randn(4, 4).bfloat16()) ** 2).mean().backward()
        optimizer.step()
        with torch.no_grad():
            average.weight.lerp_(model.weight, 1e-4)  # culprit


def decay():
    rate = torch.ones(()).bfloat16()
    for _ in range(30):
        rate *= 0.999  # culprit


def degrees():
    ones = torch.ones(1000).bfloat16()
    torch.zeros(1).bfloat16().index_add_(0, torch.zeros(1000).long(), ones)  # culprit


def train(rate, optimizer=torch.optim.AdamW, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1)).bfloat16()
    optimizer = optimizer(model.parameters(), lr=rate, **options)
    x = torch.randn(16, 8).bfloat16()
    for _ in range(20):
        optimizer.zero_grad()
        F.mse_loss(model(x), x[:, :1]).backward()
        optimizer.step()  # culprit


FAULTY = {
    "in place": (in_place, "bfloat16"),
    "rebound": (rebound, "float16"),
    "histogram": (histogram, "bfloat16"),
    "clock": (clock, "float32"),
    "moving average": (moving_average, "bfloat16"),
    "moving average by hand": (moving_average_by_hand, "bfloat16"),
    "moving average of a model": (moving_average_of_a_model, "bfloat16"),
    "decay": (decay, "bfloat16"),
    "degrees": (degrees, "bfloat16"),
    "adam": (lambda: train(1e-5), "bfloat16"),
    "foreach": (lambda: train(1e-5, foreach=True), "bfloat16"),
    "fused": (lambda: train(1e-5, fused=True), "bfloat16"),
    "sgd": (lambda: train(1e-4, torch.optim.SGD), "bfloat16"),
}


@pytest.mark.parametrize("name", FAULTY)
def test_lost_addends_are_one_warning(name):
    program, dtype = FAULTY[name]
    [finding] = findings_of(program)
    assert (finding.severity, finding.code) == ("warning", "lost-update")
    assert (finding.details["dtype"], mark(finding.location)) == (dtype, "culprit")


def series():
    total, term = torch.zeros(1).bfloat16(), torch.ones(1).bfloat16()
    for n in range(1, 40):
        total, term = total + term, term / n


def converging():
    x = torch.zeros(3).half()
    for _ in range(200):
        x += 0.2 * (torch.tensor([1.0, -2, 3]).half() - x)


def eps_in_a_loop():
    for _ in range(40):
        torch.ones(3).bfloat16() + 1e-6


def at_rest():
    x = torch.zeros(3).bfloat16()
    for _ in range(600):
        x = x + 0.3 * (torch.tensor([0.9, 0.55, 0.3]).bfloat16() - x)


def compensated():
    total, owed = torch.full((1,), 4096.0).bfloat16(), torch.zeros(1).bfloat16()
    for _ in range(100):
        addend = 1 - owed
        new = total + addend
        total, owed = new, (new - total) - addend


def compensated_in_place():
    total, owed = torch.ones(2).bfloat16(), torch.zeros(2).bfloat16()
    for _ in range(100):
        old = total.clone()
        total.add_(owed.add_(1e-3))
        owed.add_(old.sub_(total))


HEALTHY = {
    "an iteration at rest": at_rest,
    "a compensated sum": compensated,
    "a compensated sum in place": compensated_in_place,
    "a short sum": lambda: in_place(256),
    "a series": series,
    "an iteration that converges": converging,
    "an eps in a loop": eps_in_a_loop,
    "adam": lambda: train(1e-3),
    "sgd": lambda: train(0.02, torch.optim.SGD, momentum=0.9),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_ordinary_rounding_is_silent(name):
    assert findings_of(HEALTHY[name]) == []
