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


@both_levels
def test_the_word_nan_alone_blames_nothing(level):
    assert errors(stops_for_another_reason, level, "got nan") == []
