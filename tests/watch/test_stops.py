"""A program that stops itself at a NaN gets the same verdict at both levels, in whatever words."""

import contextlib

import numpy as np
import pytest
import torch
from support import both_levels, mark
from torch import nn

import torchsan


class Model(nn.Linear):
    def forward(self, x, words=None):
        out = super().forward(x.sqrt())  # culprit
        assert words is None or not out.isnan().any(), words
        return out


def stops_outside_the_model(model, x, words):
    out = model(x)
    if out.isnan().any():
        raise ValueError(words)


def stops_inside_the_model(model, x, words):
    model(x, words)


def stops_after_a_test_in_numpy(model, x, words):
    if np.isnan(model(x).detach().numpy()).any():
        raise ValueError(words)


def stops_for_another_reason(model, x, words):
    model(x)
    raise ValueError(words)


def errors(program, level, words):
    model = Model(2, 2)
    with contextlib.suppress(ValueError, AssertionError), torchsan.guard(level) as run:
        program(model, -torch.ones(3, 2), words)
    return [(f.code, mark(f.location)) for f in run.findings if f.severity == "error"]


@both_levels
@pytest.mark.parametrize("words", ["got nan", "bad batch"])
@pytest.mark.parametrize(
    "program", [stops_outside_the_model, stops_inside_the_model, stops_after_a_test_in_numpy]
)
def test_a_stop_at_a_nan_names_its_source(program, level, words):
    assert errors(program, level, words) == [("outside-domain", "culprit")]


class Formula(nn.Linear):
    def __init__(self, formula):
        super().__init__(2, 2)
        self.formula = formula

    def forward(self, x):
        return self.formula(super().forward(x), x)


def root_of_negative(out, x):
    return out * (x - 1).sqrt()  # culprit


def over_zero(out, x):
    return out / x  # culprit


def root_of_zero(out, x):
    return (out * x).sqrt()  # culprit


def distribution(out, x):
    return torch.distributions.Categorical(logits=root_of_negative(out, x), validate_args=True)


def asserts_no_inf(model, x):
    assert not model(x).isinf().any()


def asserts_good_gradients(model, x):
    model(x).sum().backward()
    assert not model.weight.grad.isnan().any()


def factors_it(model, x):
    torch.linalg.cholesky(model(x))


def under_detect_anomaly(model, x):
    with torch.autograd.set_detect_anomaly(True):
        loss = model(x).square().sum()
        loss.backward()


@both_levels
@pytest.mark.filterwarnings("ignore:Error detected")
@pytest.mark.parametrize(
    ("program", "formula"),
    [
        (asserts_no_inf, over_zero),
        (asserts_good_gradients, root_of_zero),
        (factors_it, root_of_negative),
        (under_detect_anomaly, root_of_negative),
        (lambda model, x: model(x), distribution),
    ],
)
def test_other_stops_give_one_finding_at_the_source(program, formula, level):
    model = Formula(formula)
    with pytest.raises((AssertionError, RuntimeError, ValueError)), torchsan.guard(level) as run:
        program(model, torch.zeros(2, 2))
    assert [(f.severity, mark(f.location)) for f in run.findings] == [("error", "culprit")]


@both_levels
def test_the_word_nan_alone_blames_nothing(level):
    assert errors(stops_for_another_reason, level, "got nan") == []
