"""The op and line to blame, where the op's operands or its autograd node mislead."""

import math

import numpy as np
import pytest
import torch
from support import error_of, findings_of, mark, trained
from torch import nn
from torch.utils.data import DataLoader


def test_the_backward_pass_of_an_in_place_op_on_a_slice():
    weight = nn.Parameter(torch.zeros(2, 2))

    def loss():
        hidden = weight * 2
        hidden[0].sqrt_()  # culprit
        return hidden.sum()

    finding = error_of(lambda: trained([weight], loss))
    assert (finding.phase, mark(finding.location)) == ("backward", "culprit")


def test_the_sum_in_the_backward_pass_of_expand():
    weight = nn.Parameter(torch.zeros(1))

    def loss():
        repeated = weight.expand(4)  # culprit
        return (repeated * 3e38).sum()

    finding = error_of(lambda: trained([weight], loss))
    assert (finding.phase, mark(finding.location)) == ("backward", "culprit")


def test_gradients_that_overflow_as_they_are_added_up_at_a_slice():
    weight = nn.Parameter(torch.zeros(3))

    def loss():
        hidden = weight.clone()
        left = hidden[:2]  # culprit
        right = hidden[1:]
        return ((left + right) * 3e38).sum()

    finding = error_of(lambda: trained([weight], loss))
    assert (finding.phase, mark(finding.location)) == ("backward", "culprit")


def test_the_backward_pass_of_a_librarys_autograd_function():
    from transformers.models.bloom.modeling_bloom import GeLUFunction

    weight = nn.Parameter(torch.full((2,), -1e20))

    def loss():
        hidden = GeLUFunction.apply(weight)  # culprit
        return hidden.sum()

    finding = error_of(lambda: trained([weight], loss))
    assert (finding.phase, mark(finding.location)) == ("backward", "culprit")


def test_batch_norm_does_not_blame_the_statistics_that_it_has_just_written():
    norm = nn.BatchNorm1d(2)

    def loss():
        features = torch.full((3, 2), 100.0).exp()  # culprit
        return norm(features).sum()

    findings = findings_of(lambda: trained(norm.parameters(), loss), keep_going=True)
    assert [mark(finding.location) for finding in findings] == ["culprit"]


def test_batch_norm_in_eval_does_read_its_statistics():
    norm = nn.BatchNorm1d(2).eval()

    def loss():
        norm.running_var = (-norm.running_var).sqrt()  # culprit
        return norm(torch.ones(3, 2)).sum()

    assert mark(error_of(lambda: trained(norm.parameters(), loss)).location) == "culprit"


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, number):
        return torch.tensor([1.0, math.inf])  # culprit


def from_numpy():
    return torch.from_numpy(np.array([1.0, math.inf], dtype=np.float32))  # culprit


@pytest.mark.parametrize("load", [from_numpy, lambda: next(iter(DataLoader(Rows(), 2)))])
def test_an_inf_in_a_short_row_of_data_is_no_constant(load):
    layer = nn.Linear(2, 1)
    finding = error_of(lambda: trained(layer.parameters(), lambda: layer(load()).square().sum()))
    assert (finding.code, finding.phase) == ("nonfinite-input", "input")
    assert mark(finding.location) == "culprit"


def test_a_bad_write_through_data_is_undone():
    class Signs(torch.optim.Optimizer):
        def step(self):
            for each in self.param_groups[0]["params"]:
                each.data.add_(each.grad / each.grad.abs())  # culprit

    weight = nn.Parameter(torch.tensor([0.0, 1.0]))
    optimizer = Signs([weight], {})

    def program():
        weight.square().sum().backward()
        optimizer.step()

    finding = error_of(program)
    assert (finding.phase, mark(finding.location)) == ("optimizer", "culprit")
    assert weight.tolist() == [0.0, 1.0]
