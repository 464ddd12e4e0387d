"""A faulty and a healthy call for each value that a kernel asserts on.

`row.call(tensor)` makes the call on the tensor's device. `row.faulty(device)` and
`row.healthy(device)` make it with the values on either side of the bound.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

INDEX, LABEL = "index-out-of-range", "label-out-of-range"
PROBABILITY, WEIGHTS = "probability-out-of-range", "invalid-sampling-weights"
PARAMETER = "invalid-distribution-parameter"
NEGATIVE, SIZE, OFFSETS = "negative-count", "size-mismatch", "invalid-offsets"


@dataclass(frozen=True)
class Row:
    name: str
    call: Callable
    good: list
    bad: list
    code: str
    value: float
    bound: int | None
    cpu_raises: bool = True
    """False where plain PyTorch may read out of bounds: never make that call without torchsan."""

    def healthy(self, device="cpu"):
        return self.call(torch.tensor(self.good, device=device))

    def faulty(self, device="cpu"):
        return self.call(torch.tensor(self.bad, device=device))


def data(like, *shape):
    """Distinct floats on the device of `like`."""
    return torch.arange(torch.Size(shape).numel(), device=like.device).float().view(shape) / 7


def leaf(like, *shape):
    return data(like, *shape).requires_grad_()


def ints(like, *values):
    return torch.tensor(values, device=like.device)


def out(like, dtype=torch.float32):
    return torch.empty(0, dtype=dtype, device=like.device)


def assign(i):
    tensor = data(i, 5, 2)
    tensor[i] = 1.0
    return tensor


def bag(weight, ids, offsets, **options):
    return F.embedding_bag(ids, weight, offsets, **options)


def ctc(targets, inputs=(6,), lengths=(2,)):
    return F.ctc_loss(leaf(targets, 6, 1, 5).log_softmax(-1), targets, inputs, lengths)


def unpool(function, i, dims):
    shape = (1, 1, *[1] * (dims - 1), 2)
    return function(
        leaf(i, *shape), i.view(shape), (*[1] * (dims - 1), 3), output_size=(*[1] * (dims - 1), 5)
    )


def segments(like, **options):
    return torch.segment_reduce(leaf(like, 5), "sum", **options)


# Each takes two indices into a size of 5.
FROM_ZERO = {
    "embedding": lambda i: F.embedding(i, leaf(i, 5, 2)),
    "embedding int32": lambda i: F.embedding(i.int(), leaf(i, 5, 2)),
    "embedding sparse": lambda i: F.embedding(i, leaf(i, 5, 2), sparse=True),
    "embedding max_norm": lambda i: F.embedding(i, data(i, 5, 2), max_norm=1.0),
    "embedding_bag": lambda i: bag(leaf(i, 5, 2), i, ints(i, 0, 1)),
    "embedding_bag frozen": lambda i: bag(data(i, 5, 2), i, ints(i, 0, 1), mode="max"),
    "embedding_bag closed": lambda i: bag(
        leaf(i, 5, 2), i, ints(i, 0, 2), include_last_offset=True
    ),
    "embedding_bag weighted": lambda i: bag(
        leaf(i, 5, 2), i, ints(i, 0), mode="sum", per_sample_weights=leaf(i, 2)
    ),
    "index_select": lambda i: leaf(i, 5, 2).index_select(0, i),
    "index_select last dim": lambda i: leaf(i, 2, 5).index_select(-1, i),
    "index_select out": lambda i: torch.index_select(data(i, 5), 0, i, out=out(i)),
    "gather": lambda i: leaf(i, 5).gather(0, i),
    "gather expanded": lambda i: leaf(i, 5, 3).gather(0, i[:, None].expand(2, 3)),
    "gather out": lambda i: torch.gather(data(i, 5), 0, i, out=out(i)),
    "take_along_dim flat": lambda i: leaf(i, 5).take_along_dim(i),
    "scatter": lambda i: data(i, 5).scatter(0, i, leaf(i, 2)),
    "scatter value": lambda i: data(i, 5).scatter(0, i, 1.0),
    "scatter out": lambda i: torch.scatter(data(i, 5), 0, i, 1.0, out=out(i)),
    "scatter_": lambda i: data(i, 5).scatter_(0, i, leaf(i, 2)),
    "scatter_ value": lambda i: data(i, 5).scatter_(0, i, 1.0),
    "scatter_ value reduce": lambda i: data(i, 5).scatter_(0, i, 2.0, reduce="add"),
    "scatter_add": lambda i: data(i, 5).scatter_add(0, i, leaf(i, 2)),
    "scatter_add_": lambda i: data(i, 5).scatter_add_(0, i, leaf(i, 2)),
    "scatter_add out": lambda i: torch.scatter_add(data(i, 5), 0, i, data(i, 2), out=out(i)),
    "scatter_reduce": lambda i: data(i, 5).scatter_reduce(0, i, leaf(i, 2), "amax"),
    "scatter_reduce_": lambda i: data(i, 5).scatter_reduce_(0, i, leaf(i, 2), "mean"),
    "index_add": lambda i: data(i, 5).index_add(0, i, leaf(i, 2)),
    "index_add_": lambda i: data(i, 5, 3).index_add_(0, i, leaf(i, 2, 3)),
    "index_add out": lambda i: torch.index_add(data(i, 5), 0, i, data(i, 2), out=out(i)),
    "index_reduce": lambda i: data(i, 5).index_reduce(0, i, leaf(i, 2), "amax"),
    "index_reduce_": lambda i: data(i, 5).index_reduce_(0, i, data(i, 2), "prod"),
    "index_copy": lambda i: data(i, 5).index_copy(0, i, leaf(i, 2)),
    "index_copy_": lambda i: data(i, 3, 5).index_copy_(1, i, leaf(i, 3, 2)),
    "max_unpool1d": lambda i: unpool(F.max_unpool1d, i, 1),
    "max_unpool2d": lambda i: unpool(F.max_unpool2d, i, 2),
    "max_unpool3d": lambda i: unpool(F.max_unpool3d, i, 3),
    "searchsorted": lambda i: torch.searchsorted(
        data(i, 5), data(i, 2), sorter=torch.cat([ints(i, 1, 2, 3), i])
    ),
}
FROM_EITHER_END = {
    "index": lambda i: leaf(i, 5, 2)[i],
    "index second dim": lambda i: leaf(i, 2, 5)[:, i],
    "index after a mask": lambda i: leaf(i, 1, 2, 5)[ints(i, [True, True]), i],
    "index pair": lambda i: leaf(i, 9, 5)[ints(i, 8, 0), i],
    "index twice": lambda i: leaf(i, 9, 5)[i, i],
    "index assignment": assign,
    "index_put": lambda i: data(i, 5).index_put((i,), leaf(i, 2)),
    "index_put_ accumulate": lambda i: data(i, 5).index_put_((i,), leaf(i, 2), accumulate=True),
    "index_fill": lambda i: leaf(i, 5).index_fill(0, i, 1.0),
    "index_fill_": lambda i: data(i, 5).index_fill_(0, i, data(i)),
    "take": lambda i: leaf(i, 5, 1).take(i),
    "take out": lambda i: torch.take(data(i, 5), i, out=out(i)),
    "put": lambda i: data(i, 5).put(i, leaf(i, 2)),
    "put_": lambda i: data(i, 5).put_(i, leaf(i, 2), accumulate=True),
}
LABELS = {
    "one_hot": lambda y: F.one_hot(y, 5),
    "cross_entropy": lambda y: F.cross_entropy(leaf(y, 2, 5), y),
    "cross_entropy smoothed": lambda y: F.cross_entropy(leaf(y, 2, 5), y, label_smoothing=0.1),
    "cross_entropy sequence": lambda y: F.cross_entropy(leaf(y, 1, 5, 2), y[None]),
    "nll_loss unreduced": lambda y: F.nll_loss(leaf(y, 2, 5), y, reduction="none"),
    "nll_loss image": lambda y: F.nll_loss(leaf(y, 1, 5, 1, 2), y[None, None], reduction="none"),
    "multi_margin_loss": lambda y: F.multi_margin_loss(leaf(y, 2, 5), y),
}
PROBABILITIES = {
    "BCELoss input": lambda p: F.binary_cross_entropy(p * (1 + 0 * leaf(p, 2)), data(p, 2)),
    "BCELoss target": lambda p: F.binary_cross_entropy(leaf(p, 2).sigmoid(), p),
    "bernoulli": torch.bernoulli,
    "bernoulli out": lambda p: torch.bernoulli(p, out=out(p)),
    "bernoulli_": lambda p: data(p, 2).bernoulli_(p),
}
PARAMETERS = {
    "poisson": torch.poisson,
    "normal": lambda std: torch.normal(data(std, 2), std),
    "normal around a number": lambda std: torch.normal(0.0, std),
}


def either_side(calls, good, code, bound, *bad):
    return [
        Row(f"{name} {value}", call, good, [good[0], value], code, value, bound)
        for name, call in calls.items()
        for value in bad
    ]


def along(i):
    return leaf(i, 1, 5).take_along_dim(i[None], 1)


def multilabel(y):
    return F.multilabel_margin_loss(leaf(y, 1, 3), y[None])


def bags_at(offsets):
    return bag(leaf(offsets, 5, 2), ints(offsets, 1, 2, 3), offsets)


def masked(mask):
    return data(mask, 3, 2).masked_scatter(mask[:, None], leaf(mask, 2, 2))


def masked_in_place(mask):
    return data(mask, 3).masked_scatter_(mask, data(mask, 2))


def repeat(counts, **options):
    return leaf(counts, 2).repeat_interleave(counts, **options)


def draw_many(weights):
    return torch.multinomial(weights, 3, replacement=True)


ROWS = [
    *either_side(FROM_ZERO, [0, 4], INDEX, 5, 5, -1),
    *either_side(FROM_EITHER_END, [-5, 4], INDEX, 5, 5, -6),
    *either_side(LABELS, [0, 4], LABEL, 5, 5, -1),
    *either_side(PROBABILITIES, [0.0, 1.0], PROBABILITY, 1, 1.5, -0.5),
    *either_side(PARAMETERS, [0.0, 9.0], PARAMETER, None, -0.5),
    Row("take_along_dim 5", along, [-5, 4], [0, 5], INDEX, 5, 5, False),
    Row("take_along_dim -6", along, [-5, 4], [0, -6], INDEX, -6, 5, False),
    Row("one_hot open", F.one_hot, [0, 4], [0, -1], LABEL, -1, None),
    Row("ignored label", LABELS["cross_entropy"], [-100, 4], [-100, -99], LABEL, -99, 5),
    Row(
        "uint8 label",
        lambda y: F.nll_loss(leaf(y, 2, 5), y.byte()),
        [0, 4],
        [0, 156],
        LABEL,
        156,
        5,
    ),
    Row("multilabel 3", multilabel, [2, -1, 0], [3, -1, 0], LABEL, 3, 3),
    Row("multilabel -2", multilabel, [2, -1, 0], [2, -2, 0], LABEL, -2, 3),
    Row("ctc padded label", ctc, [[1, 4, -100]], [[1, 5, -100]], LABEL, 5, 5, False),
    Row("ctc joined label", ctc, [1, 4], [1, -1], LABEL, -1, 5, False),
    Row("ctc input length", lambda n: ctc(ints(n, [1, 2]), n, ints(n, 2)), [6], [7], SIZE, 7, 6),
    Row("ctc target length", lambda n: ctc(ints(n, [1, 2]), ints(n, 6), n), [2], [3], SIZE, 3, 2),
    Row("first offset", bags_at, [0, 3], [1, 3], OFFSETS, 1, 3),
    Row("last offset", bags_at, [0, 3], [0, 4], OFFSETS, 4, 3),
    Row("decreasing offset", bags_at, [0, 2, 2], [0, 2, 1], OFFSETS, 1, 3, False),
    Row("masked_scatter", masked, [True, False, True], [True] * 3, SIZE, 6, 4),
    Row("masked_scatter_", masked_in_place, [True, False, True], [True] * 3, SIZE, 3, 2),
    Row(
        "multinomial negative",
        lambda w: w.multinomial(1),
        [0.0, 2.0],
        [-0.5, 2.0],
        WEIGHTS,
        -0.5,
        None,
    ),
    Row(
        "multinomial zero row",
        draw_many,
        [[0.0, 1.0]] * 2,
        [[0.0, 1.0], [0.0, 0.0]],
        WEIGHTS,
        0,
        None,
    ),
    Row("repeats", repeat, [0, 3], [4, -1], NEGATIVE, -1, None),
    Row(
        "repeats sized",
        lambda n: repeat(n, output_size=3),
        [0, 3],
        [4, -1],
        NEGATIVE,
        -1,
        None,
        False,
    ),
    Row("repeats sum", lambda n: repeat(n, output_size=3), [0, 3], [1, 3], SIZE, 4, 3),
    Row("bincount", torch.bincount, [0, 3], [3, -1], NEGATIVE, -1, None),
    Row("segments short", lambda n: segments(n, lengths=n), [2, 3], [2, 2], SIZE, 4, 5),
    Row(
        "segments unsafe",
        lambda n: segments(n, lengths=n, unsafe=True),
        [2, 3],
        [2, 4],
        SIZE,
        6,
        5,
        False,
    ),
    Row("segment offsets", lambda n: segments(n, offsets=n), [1, 5], [1, 6], OFFSETS, 6, 5, False),
    Row("assertion", torch._assert_async, [True], [False], "assertion-failed", False, None),
    Row(
        "assertion with text",
        lambda c: torch._assert_async(c, "no"),
        [2],
        [0],
        "assertion-failed",
        False,
        None,
    ),
]
