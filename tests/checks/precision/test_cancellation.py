"""Cancellation and wrapped data are named where the values show them, and only there."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import findings_of, mark


def found(program):
    torch.manual_seed(0)
    return findings_of(lambda: print(program()), keep_going=True)


def variance():
    x = 3000 + 0.1 * torch.randn(8, 50)
    var = x.square().mean(0) - x.mean(0) ** 2  # origin
    return torch.rsqrt(var + 1e-5)  # culprit


def distances():
    x = torch.randn(20, 16)
    norms = x.square().sum(1)
    squared = norms[:, None] - 2 * x @ x.T + norms  # origin
    return squared.sqrt()  # culprit


def distances_in_another_order():
    x = torch.randn(20, 16)
    norms = x.square().sum(1)
    squared = norms[:, None] + norms - 2 * (x @ x.T)  # origin
    return squared**0.5  # culprit


@pytest.mark.parametrize("program", [variance, distances, distances_in_another_order])
def test_the_root_of_a_cancelled_difference_names_it_and_the_stable_form(program):
    (finding,) = found(program)
    assert (mark(finding.location), mark(finding.origin)) == ("culprit", "origin")
    assert "cancellation" in finding.message
    assert "subtract before you square" in finding.hint


def test_a_difference_that_is_truly_negative_is_no_cancellation():
    (finding,) = found(lambda: (torch.ones(3).mean() - torch.full((), 2.0) ** 2).sqrt())
    assert (finding.origin, "cancellation" in finding.message) == (None, False)
    assert "clamp(" not in finding.hint


def test_a_variance_that_is_clamped_is_healthy():
    x = torch.tensor([2000.3, 2000.4, 2000.5, 2000.6])
    assert found(lambda: (x.square().mean() - x.mean() ** 2).clamp(min=0).sqrt().item()) == []


KL = {
    "by hand": lambda p, q: (p.exp() * (p - q)).sum(-1).mean(),
    "cast too late": lambda p, q: (p.float().exp() * (p.float() - q.float())).sum() / len(p),
    "kl_div": lambda p, q: F.kl_div(q, p.exp(), reduction="batchmean"),
    "kl_div of logs": lambda p, q: F.kl_div(q, p, reduction="batchmean", log_target=True),
}


def distill(divergence, dtype, distance):
    for _ in range(12):
        teacher = torch.randn(16, 100)
        student = teacher + distance * torch.randn(16, 100)
        divergence(teacher.to(dtype).log_softmax(-1), student.to(dtype).log_softmax(-1)).item()


@pytest.mark.parametrize("name", KL)
def test_a_kl_that_rounding_makes_negative(name):
    assert [f.code for f in found(lambda: distill(KL[name], torch.bfloat16, 0.01))] == [
        "cancellation"
    ]
    assert found(lambda: distill(KL[name], torch.float32, 0.01)) == []
    assert found(lambda: distill(KL[name], torch.bfloat16, 0.5)) == []


@pytest.mark.parametrize(
    "signed",
    [
        lambda p, q: (p.exp() * (q - p)).sum(-1).mean(),
        lambda p, q: (p[:, :5].exp() * (p[:, :5] - q[:, :5])).sum(-1).mean(),
        lambda p, q: (p[:, 0] - q[:, 0]).mean(),
    ],
)
def test_what_may_rightly_be_negative_is_healthy(signed):
    assert found(lambda: distill(signed, torch.bfloat16, 0.3)) == []


@pytest.mark.parametrize(("unsigned", "wide"), [("uint16", "float32"), ("uint32", "int64")])
def test_data_that_wrapped_in_numpy_explains_its_nan(unsigned, wide):
    def program():
        starts = torch.from_numpy((np.array([4, 0, 9], unsigned) - 1).astype(wide))  # origin
        return (20 - starts).log()

    (finding,) = found(program)
    assert mark(finding.origin) == "origin"
    assert f"what -1 wraps around to in {unsigned}" in finding.hint


def test_a_marker_for_missing_data_is_no_alarm_and_no_cause_once_it_is_masked():
    def program(shift):
        depth = torch.tensor([3.0, 65535.0, 9.0])
        return (depth[depth < 65535] + shift).log()

    assert found(lambda: program(0)) == []
    assert "wraps" not in found(lambda: program(-5))[0].hint
