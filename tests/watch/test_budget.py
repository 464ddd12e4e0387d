"""How many of the ops outside the model `watch` sees."""

import pytest
import torch
from torch import nn

import torchsan
from torchsan.watch import budget


def test_the_budget_is_cut_once_the_program_trains(monkeypatch):
    def ops_seen(trains):
        model = nn.Linear(2, 2)
        with torchsan.guard("watch") as run:
            if trains:
                model(torch.ones(2)).sum().backward()
            for _ in range(100):
                torch.ones(2)
        return run._report().checked["op"]

    monkeypatch.setattr(budget, "MOST_OPS_IN_TRAINING", 30)
    assert ops_seen(trains=False) == 100
    assert 30 <= ops_seen(trains=True) < 40


def ops_seen_in(glue):
    """For a training loop with `glue[n]` further ops in step n."""
    model, inputs = nn.Linear(2, 2), torch.ones(2)
    with torchsan.guard("watch") as run:
        for count in glue:
            model(inputs).sum().backward()
            model.zero_grad()
            for _ in range(count):
                torch.ones(2)
    return run._report().checked["op"]


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(budget, "MOST_OPS_IN_TRAINING", 100)
    monkeypatch.setattr(budget, "OPS_TO_RESUME", 30)


def test_a_loop_whose_glue_never_fits_is_looked_at_more_rarely(small_budget):
    steps = 240
    later = ops_seen_in([40] * 2 * steps) - ops_seen_in([40] * steps)
    assert 0 < later < steps * budget.OPS_FOR_A_BACKWARD_PASS / 8


def test_a_loop_whose_glue_fits_is_soon_seen_again_after_each_evaluation(small_budget):
    epoch = [2] * 30 + [500]
    first, later = ops_seen_in(epoch), ops_seen_in(epoch * 6) - ops_seen_in(epoch * 5)
    assert later >= first - 4 * 4  # The budget takes three steps to grow back.
