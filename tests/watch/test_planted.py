"""Faults planted once, at a late step of varied loops: `watch` gives the line that `full` gives."""

import contextlib
import itertools
import random

import pytest
import torch
from support import mark
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchsan

STEPS = 16
FORWARD = {
    "log": lambda x, bad: x + (x * 0 + 1 - 2 * bad).log(),  # log
    "div": lambda x, bad: x / (1 - bad),  # div
    "exp": lambda x, bad: x * (x * 0 + 200 * bad).exp(),  # exp
}
BACKWARD = {
    "sqrt": lambda x, bad: x + (x - x.detach() + 1 - bad).sqrt(),  # sqrt
    "acos": lambda x, bad: x + (x - x.detach() + bad).acos(),  # acos
}
FAULTS = [
    *itertools.product(["data", "model", "loss"], FORWARD),
    *itertools.product(["model", "loss"], BACKWARD),
]


class Net(nn.Module):
    def __init__(self, plant, inputs=4):
        super().__init__()
        self.plant = plant
        self.first = nn.Sequential(nn.Linear(inputs, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))
        self.last = nn.Linear(4, 4)

    def forward(self, x, bad):
        return self.last(self.plant("model", self.first(x), bad))


class Checkpointed(Net):
    def forward(self, x, bad):
        return checkpoint(self.last, self.plant("model", self.first(x), bad), use_reentrant=True)


class Policy(Net):
    def forward(self, x, bad):
        return torch.distributions.Normal(super().forward(x, bad), 1.0, validate_args=False)


def single(plant, kind=Net, use=lambda out: out):
    net = kind(plant)
    return [net], lambda x, bad: use(net(x, bad=bad))


def chained(plant):
    first, second = Net(plant), nn.Linear(4, 4)
    return [first, second], lambda x, bad: second(torch.dropout(first(x, bad).tanh(), 0.1, True))


def recurrent(plant):
    net, cell = Net(plant), nn.GRUCell(4, 4)

    def forward(x, bad):
        rows, state = torch.zeros(2, *x.shape), net(x, bad)
        for row in range(2):
            rows[row] = state = cell(x, state)
        rows *= 2
        return rows.sum(0)

    return [net, cell], forward


def distilled(plant):
    teacher, student = Net(lambda where, x, bad: x), Net(plant)

    def forward(x, bad):
        with torch.no_grad():
            target = teacher(x, bad)
        return student(x, bad) - target

    return [student], forward


MODELS = {
    "single": single,
    "chained": chained,
    "recurrent": recurrent,
    "distilled": distilled,
    "checkpointed": lambda plant: single(plant, Checkpointed),
    "policy": lambda plant: single(plant, Policy, lambda out: out.log_prob(torch.ones(4))),
}
LOOPS = ["sliced", "loader", "accumulated", "closure", "two optimizers", "clipped"]


def train(model, loop, place, fault, turns):
    def plant(where, x, bad):
        return (FORWARD | BACKWARD)[fault](x, bad) if where == place else x

    torch.manual_seed(0)
    modules, forward = MODELS[model](plant)
    weights = [weight for module in modules for weight in module.parameters()]
    count = 2 if loop == "two optimizers" else 1
    optimizers = [torch.optim.SGD(weights[n::count], lr=0.01) for n in range(count)]
    rows = [
        {"x": torch.randn(6, 4), "bad": torch.tensor(n == STEPS - 3).float()} for n in range(STEPS)
    ]

    for batch in DataLoader(rows, batch_size=None) if loop == "loader" else rows:
        turns.append(None)
        bad, x = batch.pop("bad"), batch["x"]
        x -= 0.5

        def closure(x=x, bad=bad):
            out = plant("loss", forward(plant("data", x, bad), bad), bad)
            nn.MSELoss()(out, torch.zeros(6, 4)).backward()

        if loop == "closure":
            optimizers[0].step(closure)
        else:
            closure()
            if loop == "accumulated" and len(turns) % 4:
                continue
            if loop == "clipped":
                nn.utils.clip_grad_norm_(weights, 1.0)
            for optimizer in optimizers:
                optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()


def outcome(level, plan):
    turns = []
    with contextlib.suppress(torchsan.SanitizerError), torchsan.guard(level) as run:
        train(*plan, turns)
    errors = [each for each in run.findings if each.severity == "error"]
    return [(each.code, each.location and mark(each.location)) for each in errors[:1]], len(turns)


PLANS = [(model, loop, *fault) for model, loop, fault in itertools.product(MODELS, LOOPS, FAULTS)]
random.Random(0).shuffle(PLANS)


@pytest.mark.parametrize("plans", [PLANS[:20], pytest.param(PLANS[20:], marks=pytest.mark.slow)])
def test_watch_gives_the_line_of_full_and_no_extra_turn(plans):
    differing = {}
    for plan in plans:
        at_full, at_watch = outcome("full", plan), outcome("watch", plan)
        assert at_full[0][0][1] == plan[-1], plan
        if at_watch != at_full:
            differing[plan] = at_watch, at_full
    assert differing == {}
