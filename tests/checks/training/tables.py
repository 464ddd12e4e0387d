"""Tables of small programs, each with the code that it must give, or none."""

import pytest
import torch
import torch.nn.functional as F
from support import mark
from torch import nn

import torchsan


class Programs:
    """A faulty program marks its line with `# culprit`, and may mark `# origin`."""

    def __init__(self, **settings):
        self.rows = []
        self.settings = settings

    def faulty(self, code, says="", levels=("full", "watch")):
        return lambda program: self.rows.append((program, code, says, levels)) or program

    def healthy(self, program):
        return self.faulty(None)(program)

    def parametrize(self, test):
        """`make test` runs each at one level, and `make test-slow` at the other."""
        assert self.rows, "the test comes after the programs"
        cases = [
            pytest.param(
                program,
                code,
                says,
                level,
                id=f"{program.__name__}-{level}",
                marks=() if turn == number % len(levels) else pytest.mark.slow,
            )
            for number, (program, code, says, levels) in enumerate(self.rows)
            for turn, level in enumerate(levels)
        ]
        return pytest.mark.parametrize(("program", "code", "says", "level"), cases)(test)

    def check(self, program, code, says, level):
        torch.manual_seed(0)
        with torchsan.guard(level, **self.settings) as run:
            program()
            unseen = run._session.unseen
        assert not [words for words in unseen if "bug" in words or "failed" in words]
        alarms = [finding for finding in run.findings if finding.severity != "note"]
        found = [(each.code, each.severity) for each in alarms]
        assert found == [(code, "warning")] * bool(code), found
        for finding in alarms:
            assert mark(finding.location) == "culprit", finding.location
            assert says in f"{finding.message} {finding.hint}", finding


def batch(rows=8):
    x = torch.randn(rows, 4)
    return x, x[:, :3].argmax(1)


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Linear(6, 3))


def loss_of(model):
    x, y = batch()
    return F.cross_entropy(model(x), y)


def sgd(model, lr=0.05):
    return torch.optim.SGD(model.parameters(), lr=lr)


def fit(model, steps, optimizer=None, loss=loss_of):
    optimizer = optimizer or sgd(model)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    return model
