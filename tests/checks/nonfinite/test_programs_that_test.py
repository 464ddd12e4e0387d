"""A program that looks for NaN itself has handled it, unless it goes on to use it."""

import math
import sys

import pytest
import torch
from support import both_levels, error_of, findings_of, mark
from torch import nn

import torchsan


def train(skips):
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for size in (2, 0, 2):
        optimizer.zero_grad()
        loss = (weight * torch.ones(size)).mean() * weight.sum()  # culprit
        loss.backward()
        if not skips(loss, weight.grad):
            optimizer.step()


@both_levels
@pytest.mark.parametrize(
    "skips",
    [
        lambda loss, grad: loss.isnan(),
        lambda loss, grad: not grad.isfinite().all(),
        lambda loss, grad: not math.isfinite(loss.item()),
    ],
)
def test_skipping_the_bad_batch_raises_no_alarm(skips, level):
    findings = findings_of(lambda: train(skips), level=level)
    assert [finding for finding in findings if finding.severity != "note"] == []


def test_testing_and_then_stepping_all_the_same_is_an_error():
    finding = error_of(lambda: train(lambda loss, grad: loss.isnan() and False))
    assert mark(finding.location) == "culprit"


def test_a_failed_assertion_is_explained():
    def program():
        ratio = torch.zeros(1) / 0  # culprit
        assert not ratio.isnan().any()

    assert mark(error_of(program).location) == "culprit"


def test_a_loop_that_scales_its_own_loss_and_tests_the_norm_is_healthy():
    def program():
        weight = nn.Parameter(torch.ones(4, dtype=torch.float16))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for scale in (2.0**17, 2.0**15, 2.0**13):
            optimizer.zero_grad()
            (weight.float().sum() * scale).backward()
            if nn.utils.clip_grad_norm_([weight], 1.0).isfinite():
                optimizer.step()

    assert [finding for finding in findings_of(program) if finding.severity != "note"] == []


@both_levels
def test_a_program_that_exits_at_a_bad_loss_is_told_the_line(level):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x.log())  # culprit

    model = Model(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(SystemExit), torchsan.guard(level=level) as run:
        for left in range(12, -2, -1):
            loss = model(torch.tensor([left + 0.5])).sum()
            value = loss.item()
            if not math.isfinite(value):
                print("the loss is", value)
                print("stopping")
                sys.exit(1)
            loss.backward()
            optimizer.step()
    assert [(f.severity, mark(f.location)) for f in run.findings] == [("error", "culprit")]


@pytest.mark.parametrize(("skipped", "codes"), [(7, []), (8, ["outside-domain"])])
def test_a_program_that_skips_batch_after_batch_is_warned(skipped, codes):
    weight = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], lr=0)

    def program():
        for sign in 2 * [1, *[-1] * skipped]:
            loss = (sign * weight).log()
            if loss.isfinite():
                loss.backward()
                optimizer.step()

    assert [finding.code for finding in findings_of(program)] == codes
