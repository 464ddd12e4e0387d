"""Memory that nothing wrote is reported whatever it held, and only if it does damage."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import findings_of, mark, trained
from torch import nn


def empty(*shape):
    """Unwritten but for a write that no op makes, and that leaves both ends as they are."""
    tensor = torch.empty(*shape)  # culprit
    finite(tensor)
    return tensor


def finite(tensor):
    with torch._C._DisableTorchDispatch():
        tensor.detach().view(-1)[2:-2] = 0.5


class Rotary(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("rates", torch.ones(8), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.rates.cos()


def buffer_left_out_of_the_checkpoint():
    with torch.device("meta"):
        model = Rotary()
    model.to_empty(device="cpu")  # culprit
    finite(model.rates)
    model.load_state_dict(Rotary().state_dict())
    trained(model.parameters(), lambda: model(torch.ones(2, 8)).square().mean())


def table_with_no_init():
    table = nn.Parameter(empty(5, 4))
    trained([table], lambda: F.embedding(torch.tensor([1]), table).sum())


def cast_first():
    weight = nn.Parameter(empty(4, 4).double())
    trained([weight], lambda: F.linear(torch.ones(1, 4).double(), weight).sum())


def running_sum():
    total = empty(8)
    total += torch.ones(8)
    total.mean().item()


@pytest.mark.parametrize(
    "program", [buffer_left_out_of_the_checkpoint, table_with_no_init, cast_first, running_sum]
)
def test_finite_leftovers_are_reported_at_their_allocation(program):
    (finding,) = findings_of(program)
    assert (finding.code, finding.severity) == ("uninitialized-memory", "warning")
    assert mark(finding.location) == "culprit"


def through_numpy(x):
    x.numpy()[:] = 1
    return x


def with_no_op(x):
    with torch._C._DisableTorchDispatch():
        x.zero_()
    return x


def by_rows(x):
    for row in range(len(x)):
        x[row] = row
    return x


HEALTHY = {
    "numpy": through_numpy,
    "no op": with_no_op,
    "a copy with no op": lambda x: with_no_op(x.double()).float(),
    "rows": by_rows,
    "init": nn.init.orthogonal_,
    "truncated": nn.init.trunc_normal_,
    "eye": nn.init.eye_,
    "out": lambda x: torch.mul(torch.ones(4, 4), 2, out=x),
    "beta": lambda x: torch.addmm(x, torch.ones(4, 4), torch.ones(4, 4), beta=0),
    "where": lambda x: torch.where(torch.ones(4, 4) > 0, 1, x),
    "like": lambda x: torch.full_like(x, 2) + x.new_ones(4),
    "random": lambda x: x.exponential_() + torch.bernoulli(empty(4, 4), 0.5),
    "printed": lambda x: torch.ones(4, 4) * len(str(x)) / 100,
    "grown": lambda x: torch.cat([torch.ones(4, 4), x])[:4],
    "scaled, then loaded": lambda x: x.mul(2).copy_(torch.ones(4, 4)),
    "dry run": lambda x: torch.ones(nn.Linear(4, 4)(x).shape),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_memory_that_is_written_or_not_used_is_healthy(name):
    def program():
        values, weight = HEALTHY[name](empty(4, 4)), torch.ones(4, requires_grad=True)
        assert math.isfinite(values.sum().item())
        trained([weight], lambda: (values * weight).sum())

    assert findings_of(program) == []
