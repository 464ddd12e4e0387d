"""Each cause: the code, the culprit's line and the numbers, from the operands at the bad element."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import error_of, mark, trained
from torch import nn


def t(*values):
    return torch.tensor(values, requires_grad=True)


def masked(x, *hidden):
    return x.masked_fill(torch.tensor(hidden), -torch.inf)  # origin


def ctc():
    logits = torch.zeros(3, 2, 5, requires_grad=True)
    targets = torch.tensor([[1, 2, 0, 0], [1, 2, 3, 4]])
    return F.ctc_loss(logits.log_softmax(-1), targets, [3, 3], [2, 4])  # culprit


FORWARD = [
    ("log-of-zero", "`log` of 0 is -inf", lambda: t(1.0, 0.0).log()),  # culprit
    ("outside-domain", "`log` of -2 is nan", lambda: t(1.0, -2.0).log()),  # culprit
    ("outside-domain", "`sqrt` of -0.5 is nan", lambda: t(4.0, -0.5).sqrt()),  # culprit
    ("outside-domain", "`sqrt` of -3 is nan", lambda: (t(4.0, -3.0) * 1).sqrt_()),  # culprit
    ("outside-domain", "`acos` of 1.00000012", lambda: t(0.0, 1.0000001).acos()),  # culprit
    ("outside-domain", "base -8 to the fractional power 0.5", lambda: t(-8.0) ** 0.5),  # culprit
    ("outside-domain", "negative determinant", lambda: t(-1.0, 2.0).diag().logdet()),  # culprit
    ("division-by-zero", "0 divided by 0 is nan", lambda: t(1.0, 0.0) / t(1.0, 0.0)),  # culprit
    ("division-by-zero", "3 divided by 0 is inf", lambda: t(1.0, 3.0) / t(1.0, 0.0)),  # culprit
    ("division-by-zero", "`rsqrt` of 0", lambda: t(0.0).rsqrt()),  # culprit
    ("overflow", "`exp` of 100 overflows", lambda: t(1.0, 100.0).exp()),  # culprit
    ("nothing-to-average", "empty tensor", lambda: t(1.0)[:0].mean()),  # culprit
    ("nothing-to-average", "`std` of 1 value", lambda: t(1.0).std()),  # culprit
    (
        "nothing-to-average",
        "the ignored value -100",
        lambda: F.cross_entropy(t([1.0, 2.0]), torch.tensor([-100])),  # culprit
    ),
    ("impossible-target", "sample 1 has 3 time steps for 4 labels", ctc),
    (
        "impossible-target",
        "a deliberate inf goes into the loss",
        lambda: F.cross_entropy(masked(t([1.0, 2.0]), True, False), torch.tensor([0])),  # culprit
    ),
    ("fully-masked-row", "all -inf", lambda: masked(t(1.0, 2.0), True, True).softmax(0)),  # culprit
    ("infinite-arithmetic", "0 * inf", lambda: masked(t(1.0, 2.0), True, False) * 0),  # culprit
]


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(("code", "words", "forward"), FORWARD, ids=[row[1] for row in FORWARD])
def test_a_forward_cause_is_named_at_its_line(code, words, forward):
    finding = error_of(lambda: forward().sum().backward())
    assert (finding.code, finding.phase, mark(finding.location)) == (code, "forward", "culprit")
    assert words in finding.message


BACKWARD = [
    ("`sqrt`", [0.0, 1.0], lambda w: w.sqrt()),  # culprit
    ("`acos`", [1.0, 0.0], lambda w: w.acos()),  # culprit
    ("a power", [0.0, 1.0], lambda w: w**0.3),  # culprit
    ("`svd`", [1.0, 1.0], lambda w: torch.linalg.svd(w.diag()).U * w),  # culprit
    ("`log`", [0.0, 1.0], lambda w: torch.where(w > 0, w.log(), 0)),  # culprit
]


@pytest.mark.parametrize(("words", "start", "forward"), BACKWARD, ids=[row[0] for row in BACKWARD])
def test_a_backward_cause_is_blamed_on_its_forward_line_before_the_update(words, start, forward):
    weight = nn.Parameter(torch.tensor(start))
    finding = error_of(lambda: trained([weight], lambda: forward(weight).sum()))
    assert (finding.code, finding.phase) == ("infinite-gradient", "backward")
    assert words in finding.message
    assert mark(finding.location) == "culprit"
    assert weight.tolist() == start


def test_the_line_that_wrote_a_mask_is_the_origin():
    finding = error_of(lambda: masked(t(1.0, 2.0), True, True).softmax(0).sum().backward())
    assert mark(finding.origin) == "origin"


def test_operands_are_those_of_the_first_bad_element():
    def program():
        top, bottom = t([1.0, 2.0, 3.0], [4.0, 5.0, 6.0]), torch.tensor([1.0, 0.0, 0.0])
        (top / bottom).sum().backward()

    details = error_of(program).details
    assert [operand["value"] for operand in details["operands"]] == [2.0, 0.0]
    assert (details["position"], details["count"]) == ([0, 1], 4)


def test_the_unused_branch_of_where_is_the_culprit():
    weight = nn.Parameter(torch.tensor([-1.0, 100.0]))

    def loss():
        unused = weight.exp()  # culprit
        return torch.where(weight < 0, unused, weight).sum()

    finding = error_of(lambda: trained([weight], loss))
    assert (finding.code, mark(finding.location)) == ("overflow", "culprit")
    assert "gradients" in finding.details["damage"]


def test_the_earliest_nan_is_blamed_and_the_path_leads_to_the_loss():
    def program():
        first = t(100.0).exp()  # culprit
        second = first - first  # becomes nan
        second.sum().backward()  # the loss

    finding = error_of(program)
    assert mark(finding.location) == "culprit"
    assert [(mark(hop), hop["holds"]) for hop in finding.details["path"]] == [
        ("culprit", "inf"),
        ("becomes nan", "nan"),
        ("the loss", "nan"),
    ]


def test_a_harmless_inf_beside_a_new_nan_is_not_blamed():
    def program():
        bias = torch.tensor([0.0, 1.0]).log()
        odd = (bias + t(0.0, 0.0)) / torch.tensor([1.0, 0.0])  # culprit
        odd.exp().sum().backward()

    assert mark(error_of(program).location) == "culprit"


def test_data_with_nan_is_blamed_where_it_enters():
    def program():
        table = torch.from_numpy(np.array([[1.0, np.nan]], dtype=np.float32))  # culprit
        nn.Linear(2, 1)(table[[0]]).sum().backward()

    finding = error_of(program)
    assert (finding.code, finding.phase, mark(finding.location)) == (
        "nonfinite-input",
        "input",
        "culprit",
    )


def test_a_corrupted_checkpoint_is_blamed_where_it_is_loaded(tmp_path):
    torch.save({"weight": torch.tensor([[torch.nan]]), "bias": torch.zeros(1)}, tmp_path / "m.pt")

    def program():
        state = torch.load(tmp_path / "m.pt")  # culprit
        model = nn.Linear(1, 1)
        model.load_state_dict(state)
        model(torch.ones(1)).sum().backward()

    finding = error_of(program)
    assert (finding.phase, mark(finding.location)) == ("input", "culprit")


def test_divergence_shows_the_growth():
    weight = nn.Parameter(torch.ones(1))
    finding = error_of(lambda: trained([weight], lambda: weight.square().sum(), steps=40, lr=10.0))
    assert finding.code == "divergence"
    growth = next(remark.text for remark in finding.remarks if remark.title == "growth")
    assert growth.splitlines()[0].split() == ["step", "0", "loss", "1", "gradient", "norm", "2"]
    assert weight.isfinite().all()


def test_one_bad_batch_after_steady_steps_is_no_divergence():
    weight, scales = nn.Parameter(torch.ones(1)), iter([1.0] * 9 + [200.0])
    loss = lambda: (weight * next(scales)).exp().sum()  # noqa: E731
    assert error_of(lambda: trained([weight], loss, steps=10, lr=1e-3)).code == "overflow"


def test_a_nan_produced_in_the_optimizer_does_not_stay_in_the_weight():
    weight = nn.Parameter(torch.ones(2))

    def program():
        optimizer = torch.optim.Adam([weight], eps=0)
        (weight * torch.tensor([1.0, 0.0])).sum().backward()
        optimizer.step()  # culprit

    finding = error_of(program)
    assert (finding.code, finding.phase, mark(finding.location)) == (
        "division-by-zero",
        "optimizer",
        "culprit",
    )
    assert weight.tolist() == [1.0, 1.0]


def test_a_custom_backward_is_blamed_at_its_own_line():
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sqrt()

        @staticmethod
        def backward(ctx, grad):
            return grad / ctx.saved_tensors[0]  # culprit

    weight = nn.Parameter(torch.zeros(1))
    finding = error_of(lambda: trained([weight], lambda: Root.apply(weight).sum()))
    assert (finding.phase, mark(finding.location)) == ("backward", "culprit")


def test_a_backward_finding_names_the_module():
    class Length(nn.Module):
        def forward(self, x):
            return x.square().sum().sqrt()

    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Sequential(Length()))
    finding = error_of(lambda: trained(model.parameters(), lambda: model(torch.zeros(2))))
    assert (finding.module, finding.details["module_class"]) == ("1.0", "Length")


def test_a_fused_encoder_layer_with_an_all_padding_row():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    padding = torch.tensor([[False, False], [True, True]])

    @torch.no_grad()
    def program():
        layer(torch.ones(2, 2, 8), src_key_padding_mask=padding).sum().item()  # culprit

    finding = error_of(program)
    assert (finding.code, mark(finding.location)) == ("fully-masked-row", "culprit")
