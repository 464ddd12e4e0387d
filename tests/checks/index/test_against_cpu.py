"""A rule is broken exactly when PyTorch's CPU kernel refuses the values."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torchsan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
shapes = st.lists(st.integers(1, 4), min_size=1, max_size=3)
integers = st.lists(st.integers(-5, 4), max_size=3)
floats = st.sampled_from([0.0, -0.0, 1e-30, 0.5, 1.0, 1.0000001, -1e-30, math.inf, math.nan])


def agree(call):
    try:
        call()
        refused = False
    except (IndexError, RuntimeError):
        refused = True
    try:
        with torchsan.guard():
            call()
        found = False
    except torchsan.SanitizerError:
        found = True
    assert found == refused


def spread(index, x, dim):
    """`index` along `dim`, expanded over the other dimensions of `x`."""
    lone, full = [1] * x.dim(), list(x.shape)
    lone[dim] = full[dim] = len(index)
    return index.view(lone).expand(full)


ALONG_A_DIM = {
    "index_select": lambda x, dim, i: x.index_select(dim, i),
    "subscript": lambda x, dim, i: x[(*[slice(None)] * (dim % x.dim()), i)],
    "index_fill": lambda x, dim, i: x.index_fill(dim, i, 1.0),
    "index_add": lambda x, dim, i: x.index_add(dim, i, spread(i, x, dim).float()),
    "index_copy": lambda x, dim, i: x.index_copy(dim, i, spread(i, x, dim).float()),
    "gather": lambda x, dim, i: x.gather(dim, spread(i, x, dim)),
    "scatter": lambda x, dim, i: x.scatter(dim, spread(i, x, dim), 1.0),
    "take": lambda x, _, i: x.take(i),
    "embedding": lambda x, dim, i: F.embedding(i, x.view(x.shape[dim], -1)),
}


@seeded
@given(st.sampled_from(sorted(ALONG_A_DIM)), shapes, st.integers(-3, 2), integers)
def test_indices(name, shape, dim, values):
    dim = dim if -len(shape) <= dim < len(shape) else -1
    index = torch.tensor(values, dtype=torch.long)
    agree(lambda: ALONG_A_DIM[name](torch.zeros(shape), dim, index))


@seeded
@given(integers.filter(len), st.integers(1, 4), st.integers(-2, 4), st.booleans())
def test_labels(values, classes, ignored, as_sequence):
    labels, logits = torch.tensor(values), torch.zeros(len(values), classes)
    if as_sequence:
        labels, logits = labels[None], logits.T[None]
    agree(lambda: F.cross_entropy(logits, labels, ignore_index=ignored, reduction="sum"))


@seeded
@given(st.lists(st.integers(-2, 4), min_size=1, max_size=4))
def test_lists_of_labels(values):
    agree(lambda: F.multilabel_margin_loss(torch.zeros(len(values)), torch.tensor(values)))


ON_FLOATS = {
    "bce": lambda x: F.binary_cross_entropy(x, torch.zeros_like(x)),
    "bce target": lambda x: F.binary_cross_entropy(torch.full_like(x, 0.5), x),
    "bernoulli": torch.bernoulli,
    "multinomial": lambda x: torch.multinomial(x, 1),
    "multinomial rows": lambda x: torch.multinomial(x[:, None], 2, replacement=True),
    "poisson": lambda x: torch.poisson(x.clamp(max=9)),
    "normal": lambda x: torch.normal(0.0, x.clamp(max=9)),
}


@seeded
@given(st.sampled_from(sorted(ON_FLOATS)), st.lists(floats, min_size=1, max_size=3))
def test_floats(name, values):
    agree(lambda: ON_FLOATS[name](torch.tensor(values)))


@seeded
@given(st.lists(st.booleans(), min_size=1, max_size=3), st.integers(0, 3), st.integers(0, 7))
def test_masks_that_broadcast(values, rows, given_elements):
    target, mask = torch.zeros(rows, len(values)), torch.tensor(values)
    agree(lambda: target.masked_scatter(mask, torch.zeros(given_elements)))


@seeded
@given(st.lists(st.integers(-1, 3), min_size=1, max_size=3), st.integers(1, 5))
def test_segment_lengths(values, size):
    agree(lambda: torch.segment_reduce(torch.zeros(size), "sum", lengths=torch.tensor(values)))
