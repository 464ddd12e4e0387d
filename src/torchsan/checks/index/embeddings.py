"""Lookups in `nn.Embedding` and `nn.EmbeddingBag`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchsan.checks.index import index_causes
from torchsan.checks.index.offence import INDEX_DTYPES
from torchsan.checks.index.ranges import InRange, Padded, Use
from torchsan.checks.index.sizes import Offsets
from torchsan.core.preconditions import Rule, precondition

aten = torch.ops.aten

LOOKUP = Use("an embedding with {size}", index_causes.EMBEDDING, unit=("row", "rows"))


class Renormed(InRange):
    """The ids of `max_norm`. On the CPU, a negative one is left to the lookup that follows."""

    @property
    def least(self) -> int:
        return -self.bound if self.subject.is_cpu else 0

    def valid(self) -> str:
        return f"0 to {self.bound - 1}"


def _rows(ids: Tensor, shape: Sequence[int], rule: type[InRange] = InRange) -> Iterable[Rule]:
    if len(shape) != 2 or ids.dtype not in INDEX_DTYPES or not ids.numel():
        return ()
    return (rule(ids, shape[0], LOOKUP, shape),)


@precondition(aten.embedding.default, aten.embedding.out)
def lookup(weight: Tensor, ids: Tensor, *_: object, **__: object) -> Iterable[Rule]:
    return _rows(ids, weight.shape)


@precondition(
    aten.embedding_renorm_.default, aten.embedding_renorm.default, aten.embedding_renorm.out
)
def renorm(weight: Tensor, ids: Tensor, *_: object, **__: object) -> Iterable[Rule]:
    return _rows(ids, weight.shape, Renormed)


@precondition(
    aten.embedding_dense_backward.default, aten.embedding_sparse_backward.default, echo=True
)
def lookup_backward(grad: Tensor, ids: Tensor, rows: int, *_: object) -> Iterable[Rule]:
    return _rows(ids, (rows, grad.shape[-1]))


def _bags(ids: Tensor, offsets: Tensor, shape: Sequence[int], closed: bool) -> Iterator[Rule]:
    """With `closed`, the last offset ends the last bag."""
    if ids.dim() != 1 or offsets.dim() != 1 or offsets.dtype not in INDEX_DTYPES:
        return
    if not offsets.numel():
        return
    yield Offsets(offsets, ids.numel(), "ids", from_zero=True)
    if not closed:
        yield from _rows(ids, shape)
    elif _rows(ids, shape):
        yield Padded(ids, shape[0], LOOKUP, shape, lengths=offsets[-1])


@precondition(
    *(aten._embedding_bag.default, aten._embedding_bag.out),
    *(aten._embedding_bag_forward_only.default, aten._embedding_bag_forward_only.out),
)
def bags(weight: Tensor, ids: Tensor, offsets: Tensor, *rest: Any, **_: object) -> Iterator[Rule]:
    include_last_offset = len(rest) > 4 and rest[4]
    return _bags(ids, offsets, weight.shape, include_last_offset)


@precondition(aten._embedding_bag_backward.default, echo=True)
def bags_backward(grad: Tensor, ids: Tensor, offsets: Tensor, *rest: Any) -> Iterator[Rule]:
    rows = rest[3]
    return _bags(ids, offsets, (rows, grad.shape[-1]), closed=False)


@precondition(aten._embedding_bag_per_sample_weights_backward.default, echo=True)
def bag_weights_backward(
    _: Tensor, weight: Tensor, ids: Tensor, offsets: Tensor, *__: object
) -> Iterator[Rule]:
    return _bags(ids, offsets, weight.shape, closed=False)
