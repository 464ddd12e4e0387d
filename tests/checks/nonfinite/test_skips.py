"""A loop that skips every update is warned. One that goes on to learn is not."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import findings_of, mark
from torch import nn


def by_loss(loss, weight):
    if not math.isfinite(loss.item()):
        return False
    loss.backward()
    return True


def by_loss_afterwards(loss, weight):
    loss.backward()
    return loss.isfinite()


def by_norm(loss, weight):
    loss.backward()
    return math.isfinite(nn.utils.clip_grad_norm_([weight], 1.0).item())


def by_elements(loss, weight):
    loss.backward()
    return not weight.grad.isnan().any()


GUARDS = [by_loss, by_loss_afterwards, by_norm, by_elements]


def loop(is_good, bad_steps, steps):
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        target = torch.full((2,), -1.0 if step < bad_steps else 1.0).sqrt()  # culprit
        if is_good(F.mse_loss(weight, target), weight):
            optimizer.step()


@pytest.mark.parametrize("guard", GUARDS)
def test_skipping_every_update_gives_one_warning(guard):
    (finding,) = findings_of(lambda: loop(guard, 12, 12))
    assert (finding.severity, mark(finding.location)) == ("warning", "culprit")
    assert "skipped 12 updates in a row" in finding.details["damage"]


@pytest.mark.parametrize("guard", GUARDS)
def test_a_bad_start_is_no_alarm(guard):
    assert {each.severity for each in findings_of(lambda: loop(guard, 12, 14))} <= {"note"}


def test_a_long_run_is_warned_before_it_ends():
    assert [each.severity for each in findings_of(lambda: loop(by_loss, 100, 101))] == ["warning"]


def test_weights_that_are_updated_by_hand_are_learning():
    def program():
        weight = torch.tensor([0.0, 4.0], requires_grad=True)
        for _ in range(12):
            weight.grad = None
            weight.sqrt().sum().backward()
            weight.data -= 0.1 * weight.grad.nan_to_num(0, 0, 0)

    assert findings_of(program) == []


def test_scratch_space_is_not_taken_for_a_source():
    """The CTC kernel leaves part of its second result unwritten, and its backward gets that."""
    weight = torch.zeros(2, 1, 3, requires_grad=True)

    def program():
        for _ in range(10):
            weight.grad = None
            loss = F.ctc_loss(weight.log_softmax(-1), torch.tensor([[1, 2, 1]]), [2], [3])
            with torch._C._DisableTorchDispatch():
                node = loss.grad_fn
                while "CtcLoss" not in node.name():
                    node = node.next_functions[0][0]
                node._saved_result1.data[0, 0, -1] = math.nan
            by_norm(loss, weight)

    assert [(f.code, f.severity) for f in findings_of(program)] == [
        ("impossible-target", "warning")
    ]


@pytest.mark.parametrize("result", [0, 1])
def test_a_nan_is_followed_through_each_state_of_an_lstm(result):
    def program():
        x = torch.zeros(3, 1, 2) / 0  # culprit
        print(nn.LSTM(2, 2)(x)[1][result].sum().item())

    assert [mark(each.location) for each in findings_of(program, keep_going=True)] == ["culprit"]
