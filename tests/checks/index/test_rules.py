"""The rules by themselves, as the accelerator path uses them."""

import dataclasses

import pytest
import torch
from checks.index.rows import ROWS
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import torchsan.checks.index  # noqa: F401 (it fills the table)
from torchsan.core.preconditions import table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
each_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
aten = torch.ops.aten
COMPOSITES = {
    torch.nn.functional.one_hot: aten.one_hot.default,
    torch.Tensor.take_along_dim: aten.take_along_dim.default,
}


class Substituting(TorchDispatchMode):
    """Runs every kernel on harmless values, and keeps the rules that it meets."""

    def __init__(self):
        super().__init__()
        self.rules = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        operands = args, kwargs or {}
        for rule in table()[op].rules(*args, **operands[1]) if op in table() else ():
            self.rules.append(rule)
            operands = substitute(rule, operands)
        return op(*operands[0], **operands[1])


class Composites(TorchFunctionMode):
    def __init__(self, mode):
        super().__init__()
        self.mode = mode

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in COMPOSITES:
            return self.mode.__torch_dispatch__(COMPOSITES[function], types, args, kwargs)
        return function(*args, **kwargs or {})


def substitute(rule, operands):
    """In `x[i, i]` each use has a rule of its own, so only the first is replaced."""
    spare = [each for each in [rule.harmless()] if each is not None]
    return tree_map(lambda each: spare.pop() if spare and each is rule.subject else each, operands)


def rules_met(call):
    with Substituting() as mode, Composites(mode):
        result = call()
        if result is not None and result.requires_grad:
            result.sum().backward()
    return mode.rules


@each_row
def test_a_healthy_subject_holds_and_is_its_own_substitute(row):
    rules = rules_met(row.healthy)
    assert rules
    for rule in rules:
        assert rule.holds() and not rule.broken()
        harmless = rule.harmless()
        assert harmless is None or torch.equal(harmless, rule.subject)


ON_HOST = ("searchsorted", "normal", "bincount", "segments short", "ctc input", "ctc target")
"""For these CUDA raises an ordinary exception, so nothing may stand in for the subject."""


def is_on_host(row):
    return row.name.startswith(ON_HOST) or row.name == "repeats"


@pytest.mark.parametrize("row", [r for r in ROWS if not is_on_host(r)], ids=lambda row: row.name)
def test_forward_and_backward_kernels_take_the_substitute_for_a_faulty_subject(row):
    first = next(rule for rule in rules_met(row.faulty) if rule.broken())
    assert not first.holds()
    assert first.cpu_raises() == row.cpu_raises
    assert dataclasses.replace(first, subject=first.harmless()).holds()


@pytest.mark.parametrize("row", list(filter(is_on_host, ROWS)), ids=lambda row: row.name)
def test_what_cuda_raises_on_the_host_is_not_put_off(row):
    assert any(rule.harmless() is None for rule in rules_met(row.healthy))


@each_row
def test_the_flag_and_the_substitute_never_read_a_value(row):
    for rule in rules_met(row.healthy):
        # A meta tensor has no values, so whatever would sync raises.
        blind = dataclasses.replace(rule, subject=rule.subject.detach().to("meta"))
        assert (blind.broken().shape, blind.broken().dtype) == ((), torch.bool)
        harmless = blind.harmless()
        assert harmless is None or harmless.shape == rule.subject.shape


def test_an_expanded_index_stays_expanded():
    index = torch.tensor([[0], [7]]).expand(2, 1000)
    (rule,) = table()[aten.gather.default].rules(torch.zeros(5, 1000), 0, index)
    assert rule.harmless().stride(1) == 0
    assert rule.fault().details["count"] == 1000
