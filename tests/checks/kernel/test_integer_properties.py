"""Repaired integer ops against Python's integers, over the whole range of each dtype."""

import itertools
import math
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchsan

UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
seeded = settings(derandomize=True, max_examples=25, deadline=None, database=None)

BINARY = {
    torch.add: operator.add,
    torch.sub: operator.sub,
    torch.floor_divide: operator.floordiv,
    torch.remainder: operator.mod,
    torch.maximum: max,
    torch.minimum: min,
    torch.gcd: math.gcd,
    torch.lcm: math.lcm,
    torch.lt: operator.lt,
    torch.ge: operator.ge,
}


def pairs(dtype):
    """Lists of two values each, often at the edges: of the dtype, of int64 and of float64."""
    top = torch.iinfo(dtype).max
    edges = [edge for edge in (top, top // 2, top // 2 + 1, 2**53 + 1) if edge <= top]
    value = st.integers(1, top) | st.sampled_from(edges)
    return st.lists(st.tuples(value, value), min_size=1, max_size=5)


def for_all_pairs(dtype, check):
    """One guard serves every example."""

    @seeded
    @given(pairs(dtype))
    def each(rows):
        left, right = map(list, zip(*rows, strict=True))
        check(left, right, torch.tensor(left, dtype=dtype), torch.tensor(right, dtype=dtype))

    with torchsan.guard(fix=True) as run:
        each()
    assert any(finding.code == "missing-kernel" for finding in run.findings)


def wrapped(values, dtype):
    return [value % (torch.iinfo(dtype).max + 1) for value in values]


@pytest.mark.parametrize("dtype", UNSIGNED)
def test_ops_of_two_operands(dtype):
    def check(left, right, x, y):
        for op, exact in BINARY.items():
            result = op(x, y)
            assert result.dtype == (torch.bool if op in (torch.lt, torch.ge) else dtype)
            assert result.tolist() == wrapped(map(exact, left, right), dtype), op

    for_all_pairs(dtype, check)


@pytest.mark.parametrize("dtype", UNSIGNED)
def test_ops_with_a_python_number(dtype):
    def check(left, right, x, y):
        number, bits = right[0], right[0] % 16
        results = {
            lambda value: value + number: x + number,
            lambda value: value % number: x % number,
            lambda value: value > number: x > number,
            lambda value: min(value, number): x.clamp(max=number),
            lambda value: value >> bits: x >> bits,
            lambda value: value << bits: x << bits,
            lambda value: value**3: x**3,
            operator.neg: -x,
            operator.invert: ~x,
        }
        for position, (exact, result) in enumerate(results.items()):
            assert result.tolist() == wrapped(map(exact, left), dtype), position

    for_all_pairs(dtype, check)


@pytest.mark.parametrize("dtype", UNSIGNED)
def test_reductions(dtype):
    def check(left, right, x, y):
        assert [(x @ y).item()] == wrapped([sum(map(operator.mul, left, right))], dtype)
        assert x.cumsum(0, dtype=dtype).tolist() == wrapped(itertools.accumulate(left), dtype)
        assert [each.item() for each in x.aminmax()] == [min(left), max(left)]
        assert x.topk(len(left)).values.tolist() == sorted(left, reverse=True)
        assert x.argmax().item() == left.index(max(left))

    for_all_pairs(dtype, check)
