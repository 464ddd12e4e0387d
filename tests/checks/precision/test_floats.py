"""Constants and results that a 16-bit float cannot hold."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import both_levels, error_of, findings_of, mark
from torch import nn

import torchsan
from torchsan.core.oplog import OpLog


def half(*values):
    return torch.tensor(values, dtype=torch.float16)


def eps_on_an_earlier_line():
    x = half(0, 0)
    spread = (x.var() + 1e-12).sqrt()  # culprit
    return x / spread


def eps_in_a_log():
    return (half(0, 0.5) + 1e-10).log()  # culprit


def eps_as_a_tensor():
    count = torch.maximum(half(0, 2), torch.tensor(1e-9))  # culprit
    return half(0, 1) / count


def eps_in_a_buffer():
    eps = torch.tensor(1e-12).half()  # culprit
    return half(0, 1) / (half(0, 2) + eps)


def eps_in_place():
    count = half(0, 2)
    count.clamp_(min=1e-9)  # culprit
    return half(0, 1) / count[:, None]


def eps_in_batch_norm():
    return F.batch_norm(half([0], [0]), None, None, training=True, eps=1e-12)  # culprit


def bound_below_one():
    p = torch.tensor([1.0, 0.5]).bfloat16().clamp(1e-6, 1 - 1e-6)  # culprit
    return (1 - p).log() * 0


def additive_mask():
    mask = (1 - half(0, 0)) * -1e9  # culprit
    return (half(1, 2) + mask).softmax(0)


def mask_by_where():
    scores = torch.where(torch.tensor([True, True]), -1e9, half(1, 2))  # culprit
    return scores.softmax(0)


def mask_by_assignment():
    scores = half(1, 2)
    scores[scores > 0] = -1e9  # culprit
    return scores.softmax(0)


def mask_cast_to_bfloat16():
    mask = torch.full((2,), torch.finfo(torch.float32).min).bfloat16()  # culprit
    return mask.softmax(0)


def variance_divided_away():
    x = half(400, -400, 1)
    variance = (x * x).mean()  # culprit
    return x / variance.sqrt()


def dice_of_a_large_mask():
    mask = torch.ones(40_000).half()
    union = mask.sum() + mask.sum()  # culprit
    return mask.sum() / union


def nearest_of_far_points():
    distance = half(500, 300, 400).square()  # culprit
    return distance.argmin()


def product_under_autocast():
    with torch.autocast("cpu", dtype=torch.float16):
        scores = torch.full((2, 64), 40.0) @ torch.full((64, 2), 40.0)  # culprit
        return (scores / 8).softmax(-1)


def cast_of_raw_features():
    prices = torch.tensor([250_000.0, 90_000.0]).half()  # culprit
    return prices - prices.mean()


def entropy_of_a_sure_choice():
    p = half(20, 0).softmax(0)  # culprit
    return p * p.log()


def length_of_a_tiny_vector():
    x = half(2**-14, 0)
    squares = x * x  # culprit
    return x / squares.sum().sqrt()


def cached_probabilities():
    p = torch.tensor([2.0**-30, 1]).half()  # culprit
    return p.float().log()


def sigmoid_that_reaches_one():
    p = torch.tensor([7.0]).bfloat16().sigmoid()  # culprit
    return (1 - p).log()


def likeliest_of_long_products():
    joint = half([2**-10] * 3, [2**-9] * 3).prod(1)  # culprit
    return joint.argmax()


FAULTY = {
    likeliest_of_long_products: ("vanishing-value", "float16", 2**-30),
    entropy_of_a_sure_choice: ("vanishing-value", "float16", math.exp(-20)),
    length_of_a_tiny_vector: ("vanishing-value", "float16", 2**-28),
    cached_probabilities: ("vanishing-value", "float16", 2**-30),
    sigmoid_that_reaches_one: ("vanishing-value", "bfloat16", 1 / (1 + math.exp(-7))),
    eps_on_an_earlier_line: ("vanishing-eps", "float16", 1e-12),
    eps_in_a_log: ("vanishing-eps", "float16", 1e-10),
    eps_as_a_tensor: ("vanishing-eps", "float16", 1e-9),
    eps_in_a_buffer: ("vanishing-eps", "float16", 1e-12),
    eps_in_place: ("vanishing-eps", "float16", 1e-9),
    eps_in_batch_norm: ("vanishing-eps", "float16", 1e-12),
    bound_below_one: ("vanishing-eps", "bfloat16", 1 - 1e-6),
    additive_mask: ("constant-overflow", "float16", -1e9),
    mask_by_where: ("constant-overflow", "float16", -1e9),
    mask_cast_to_bfloat16: ("dtype-overflow", "bfloat16", torch.finfo(torch.float32).min),
    variance_divided_away: ("dtype-overflow", "float16", 160_000),
    dice_of_a_large_mask: ("dtype-overflow", "float16", 80_000),
    nearest_of_far_points: ("dtype-overflow", "float16", 250_000),
    product_under_autocast: ("dtype-overflow", "float16", 102_400),
    cast_of_raw_features: ("dtype-overflow", "float16", 250_000),
}


@pytest.mark.parametrize("program", FAULTY)
def test_the_op_that_lost_the_value_is_blamed(program):
    code, dtype, value = FAULTY[program]
    finding = error_of(lambda: program().float().mean().mul(0).item())
    assert (finding.family, finding.code, mark(finding.location)) == ("precision", code, "culprit")
    assert finding.details["dtype"] == dtype
    assert finding.details["value"] == pytest.approx(value, rel=1e-6, abs=0)


LOWEST = torch.finfo(torch.float16).min
HEALTHY = {
    "weights that underflow": lambda: half(20, 0).softmax(0) * half(3, 4),
    "a log that is only ranked": lambda: half(20, 0).softmax(0).log().argmax(),
    "an eps that nothing needs": lambda: F.normalize(half([3, 4])),
    "instance norm of real data": lambda: F.instance_norm(half([[1, 2, 4]]), eps=1e-9),
    "built-in layer norm of zeros": lambda: F.layer_norm(half(0, 0), (2,), eps=1e-12),
    "an eps that fits": lambda: half(0) / (half(0) + 1e-7),
    "sigmoid by hand": lambda: 1 / (1 + half(12, 30, 0).exp()),
    "silu by hand": lambda: half(-12, -30) / (1 + half(12, 30).exp()),
    "gelu by hand": lambda: (0.044715 * half(60, -60, 1) ** 3).tanh(),
    "a mask that becomes -inf": lambda: (half(1, 2) + half(0, 1) * -1e9).softmax(0),
    "a row of lowest values": lambda: (half(-40, 2, 9) + half(LOWEST, LOWEST, LOWEST)).softmax(0),
    "a bounded exp": lambda: half(20, 1).exp().clamp(max=100),
    "a far kernel": lambda: (-half(300, 1).square()).exp(),
    "the nearest of near points": lambda: half(500, 3, 400).square().argmin(),
    "the largest that fits": lambda: half(255).square(),
    "a discarded 0/0": lambda: (half(0, 1) / (half(0, 1) + 1e-9)).where(half(0, 1) > 0, 0),
    "an overwritten eps": lambda: (half(0, 1) + 1e-9).fill_(2).reciprocal(),
    "sparse": lambda: (half([0, 1]).to_sparse() * 2).to_dense(),
    "dropout": lambda: F.dropout(half(1, 1, 1, -torch.inf).exp()),
}


@pytest.mark.parametrize("fix", [False, True])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_expression_is_left_alone(name, fix):
    torch.manual_seed(0)
    expected = HEALTHY[name]().tolist(), torch.rand(1)
    torch.manual_seed(0)
    with torchsan.guard(fix=fix) as run:
        assert (HEALTHY[name]().tolist(), torch.rand(1)) == expected
    # A repair cannot know that the program will cope with an intermediate.
    assert all(fix and finding.details["repaired"] for finding in run.findings)


@pytest.mark.parametrize(
    ("program", "code"),
    [
        (lambda: torch.tensor(100.0).exp(), "overflow"),
        (lambda: half(100).exp(), "overflow"),
        (lambda: half(20, 0, -200).softmax(0).log(), "log-of-zero"),
        (lambda: half(0) / half(0), "division-by-zero"),
        (lambda: (half(-1, 0) + 1e-12).sqrt(), "outside-domain"),
    ],
)
def test_what_float32_would_not_fix_stays_nonfinite(program, code):
    finding = error_of(lambda: program().sum().mul(0).item())
    assert (finding.family, finding.code) == ("nonfinite", code)


def test_a_value_that_vanished_is_repaired():
    with torchsan.guard(fix=True) as run:
        assert length_of_a_tiny_vector().tolist() == [1, 0]
    assert [(f.code, f.severity) for f in run.findings] == [("vanishing-value", "note")]


@pytest.mark.parametrize(("weight", "scales", "warns"), [(1e-9, 0, 1), (1e-9, 1, 0), (1e-3, 0, 0)])
def test_gradients_that_underflow_for_want_of_a_scaler(weight, scales, warns):
    def train():
        torch.manual_seed(0)
        model, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu", enabled=bool(scales))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = weight * model(torch.ones(2, 4)).float().sum()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    found = [(f.code, f.severity, f.phase) for f in findings_of(train)]
    assert found == [("vanishing-value", "warning", "backward")] * warns


def test_an_overflow_that_the_program_clamps_is_a_note():
    [note] = findings_of(lambda: half(300).square().clamp(max=64504).tolist())
    assert (note.severity, note.code) == ("note", "dtype-overflow")


def test_a_cast_that_saturates_is_a_warning():
    assert not findings_of(lambda: torch.tensor([450.0]).to(torch.float8_e4m3fn))
    [finding] = findings_of(lambda: torch.tensor([1000.0]).to(torch.float8_e4m3fn))
    assert (finding.severity, finding.details["limit"]) == ("warning", 448)


@both_levels
def test_a_refused_constant_keeps_its_exception(level):
    def program():
        half(1, 2).masked_fill(torch.tensor([True, False]), -1e9)  # culprit

    with pytest.raises(RuntimeError, match="without overflow") as caught:  # noqa: SIM117
        with torchsan.guard(level=level):
            program()
    finding = caught.value.finding
    assert (finding.code, mark(finding.location)) == ("constant-overflow", "culprit")
    assert (finding.details["dtype"], finding.details["limit"]) == ("float16", 65504)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, torch.uint8, torch.int8, torch.int16, torch.int32]
)
def test_each_dtype_that_refuses_a_constant_is_named(dtype):
    finding = error_of(lambda: torch.full((2,), 1e39, dtype=dtype))
    assert f"torch.{finding.details['dtype']}" == str(dtype)


@pytest.mark.parametrize("fix", [False, True])
@pytest.mark.parametrize("foreach", [False, True])
def test_adam_on_float16_is_an_error_even_with_fix(foreach, fix):
    weight = nn.Parameter(half(1, 1))
    optimizer = torch.optim.Adam([weight], foreach=foreach)
    weight.grad = half(0, 1e-3)
    finding = error_of(optimizer.step, fix=fix)
    assert (finding.code, finding.phase) == ("vanishing-eps", "optimizer")
    assert "float32" in finding.hint


def test_an_eps_that_fails_only_in_the_gradient():
    weight = nn.Parameter(half(0, 1))

    def program():
        (weight.square() + 1e-12).sqrt().sum().backward()  # culprit
        torch.optim.SGD([weight]).step()

    finding = error_of(program)
    assert (finding.code, finding.phase) == ("vanishing-eps", "backward")
    assert mark(finding.location) == "culprit"


@pytest.mark.parametrize("options", [{}, {"fix": True}, {"shadow": True}])
def test_steps_that_a_scaler_skips_are_healthy(options):
    def train():
        torch.manual_seed(0)
        model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(14):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = F.mse_loss(model(torch.randn(8, 4)), torch.full((8, 1), 300.0))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), model.bias.item()

    expected = train()
    assert expected[0] <= 2**8
    with torchsan.guard(**options) as run:
        assert train() == expected
    assert not run.findings


@pytest.mark.parametrize("program", [eps_on_an_earlier_line, additive_mask, cast_of_raw_features])
def test_the_cause_is_found_without_a_sync_for_each_op(program, monkeypatch):
    monkeypatch.setattr(OpLog, "defer_on_cpu", True)
    finding = error_of(lambda: program().tolist())
    assert (finding.code, mark(finding.location)) == (FAULTY[program][0], "culprit")


def test_a_constant_that_overflows_before_any_op_is_the_origin_of_its_inf():
    finding = error_of(lambda: mask_by_assignment().tolist())
    assert (finding.code, mark(finding.origin)) == ("fully-masked-row", "culprit")
