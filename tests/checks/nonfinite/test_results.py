"""What becomes of a NaN or Inf that the program reads into Python."""

import logging
import sys

import numpy as np
import pytest
import torch
from scipy.stats import rankdata
from support import both_levels, error_of, mark, trained
from torch import nn
from torch.utils.data import DataLoader

import torchsan


def shares():
    return torch.tensor([1.0, 0.0]) / torch.tensor([2.0, 0.0])  # culprit


def severities(program, **settings):
    with torchsan.guard(keep_going=True, **settings) as run:
        program()
    return [finding.severity for finding in run.findings]


@pytest.mark.parametrize(
    ("program", "verdict"),
    [
        (lambda: print(shares().tolist()), ["warning"]),
        (lambda: print(shares().tolist()[0], "for information"), ["warning"]),
        (lambda: shares().sum().item() < 1, ["error"]),
        (lambda: shares().numpy().argmax(), ["warning"]),
        (lambda: rankdata(shares()[1:]), ["note"]),
        (lambda: print(torch.full((9,), 0.1).half().prod().log().item()), ["warning"]),
        (lambda: print(min((1 / torch.zeros(())).item(), 100)), ["warning"]),
        (lambda: print(shares().where(torch.tensor([True, False]), torch.nan)), []),
    ],
    ids=[
        "printed",
        "picked from",
        "compared",
        "computed with",
        "in a library",
        "underflowed",
        "capped",
        "replaced by a marker",
    ],
)
def test_the_verdict_follows_what_is_read(program, verdict):
    assert severities(program) == verdict


def test_it_may_be_logged_many_updates_later():
    weight = nn.Parameter(torch.ones(1))

    def program():
        kept = shares().sum().item()
        trained([weight], weight.sum, steps=3)
        logging.StreamHandler(sys.stderr).emit(logging.makeLogRecord({"msg": kept}))

    assert mark(error_of(program).location) == "culprit"


def test_a_marker_does_not_excuse_an_older_nan():
    def program():
        print((shares() * 2).sqrt().relu().where(torch.tensor([True, True]), torch.nan))

    assert mark(error_of(program).location) == "culprit"


@pytest.mark.parametrize(
    "way_back",
    [lambda x: torch.ones(2) / x.sum().item(), lambda x: torch.from_numpy(np.log(x.numpy()))],
    ids=["number", "array"],
)
def test_its_trace_goes_on_when_it_comes_back(way_back):
    weight = nn.Parameter(torch.ones(2))
    with pytest.raises(torchsan.SanitizerError), torchsan.guard() as run:
        (weight * way_back(shares())).sum().backward()
    assert [mark(finding.location) for finding in run.findings] == ["culprit"]


def test_a_cast_to_an_integer_does_not_hide_the_source():
    finding = error_of(lambda: (shares() * 255).to(torch.uint8).float())
    assert (finding.code, mark(finding.location)) == ("division-by-zero", "culprit")


def test_an_infinite_learning_rate_is_blamed_on_its_source():
    weight = nn.Parameter(torch.ones(1))

    def program():
        rate = torch.zeros(()).rsqrt().item()  # culprit
        trained([weight], weight.sum, lr=rate)

    assert (mark(error_of(program).location), weight.item()) == ("culprit", 1)


def test_padding_of_minus_inf_is_blamed_on_the_mean_that_spreads_it():
    def program():
        padded = nn.functional.pad(torch.ones(2, requires_grad=True), (0, 1), value=-torch.inf)
        pooled = padded.amax() + padded.mean()  # culprit
        pooled.square().backward()

    assert mark(error_of(program).location) == "culprit"


def test_an_inf_from_before_the_guard_is_not_called_deliberate():
    logs = torch.zeros(1).log()
    finding = error_of(lambda: (logs + torch.ones(1, requires_grad=True)).sum().backward())
    assert ("already held -inf" in finding.message, finding.origin) == (True, None)


@both_levels
def test_a_batch_with_no_samples_is_no_fault(level):
    model = nn.Linear(1, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def program():
        for x in DataLoader([torch.ones(2, 1), torch.ones(0, 1)], batch_size=None):
            model(x).mean().backward()
            optimizer.step()

    assert severities(program, level=level) == []


def test_at_watch_a_marker_is_no_alarm():
    class Undefined(nn.Module):
        def forward(self):
            return torch.tensor(torch.nan)

    metric = Undefined()
    assert severities(lambda: print(metric()), level="watch") == []
    assert severities(lambda: torch.tensor([1, torch.nan]).numpy(), level="watch") == []
    from_before = torch.tensor([1, torch.nan])
    assert severities(lambda: from_before.numpy(), level="watch") == ["note"]


def test_a_note_at_each_step_does_not_hide_a_bad_gradient():
    weight = nn.Parameter(torch.ones(1))
    scales = iter([1.0, 1.0, 0.0])

    def loss():
        print(torch.zeros(()).log().item())
        return (weight * next(scales)).sqrt().sum()  # culprit

    finding = error_of(lambda: trained([weight], loss, steps=3))
    assert (mark(finding.location), "gradients" in finding.details["damage"]) == ("culprit", True)
    assert weight.item() > 0
