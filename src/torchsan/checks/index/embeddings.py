"""Lookups in `nn.Embedding` and `nn.EmbeddingBag`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchsan.checks.index import index_causes
from torchsan.checks.index.offence import INDEX_DTYPES
from torchsan.checks.index.offsets import LastOffset, Offsets
from torchsan.checks.index.ranges import InRange, Padded, Use
from torchsan.core.preconditions import Rule, precondition

aten = torch.ops.aten

LOOKUP = Use("an embedding with {size}", index_causes.EMBEDDING, unit=("row", "rows"))
MAX = 2
"""The `mode` of a bag."""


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


def _bags(
    ids: Tensor, offsets: Tensor, shape: Sequence[int], reads_all: bool = True
) -> Iterator[Rule]:
    """Without `reads_all`, the kernel stops at the last offset."""
    if ids.dim() != 1 or offsets.dim() != 1 or offsets.dtype not in INDEX_DTYPES:
        return
    if not offsets.numel():
        return
    # CUDA starts the first bag at 0, whatever its offset is.
    yield Offsets(offsets, ids.numel(), "ids", "unread" if offsets.is_cuda else "zero")
    if reads_all:
        yield from _rows(ids, shape)
    elif _rows(ids, shape):
        yield Padded(ids, shape[0], LOOKUP, shape, lengths=offsets[-1])


@precondition(
    *(aten._embedding_bag.default, aten._embedding_bag.out),
    *(aten._embedding_bag_forward_only.default, aten._embedding_bag_forward_only.out),
)
def bags(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _scale_grad: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    _weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
    **_: object,
) -> Iterator[Rule]:
    # Only the CPU's fast path for sums and means ends the last bag at the last offset.
    is_fast = (
        weight.is_cpu and mode != MAX and padding_idx < 0 and weight.dtype is not torch.float64
    )
    stops_early = include_last_offset and is_fast and weight.stride()[-1:] == (1,)
    rules = list(_bags(ids, offsets, weight.shape, reads_all=not stops_early))
    yield from rules
    if rules and include_last_offset:
        yield LastOffset(offsets, ids.numel())


@precondition(aten._embedding_bag_backward.default, echo=True)
def bags_backward(grad: Tensor, ids: Tensor, offsets: Tensor, *rest: Any) -> Iterator[Rule]:
    rows = rest[3]
    return _bags(ids, offsets, (rows, grad.shape[-1]))


@precondition(aten._embedding_bag_per_sample_weights_backward.default, echo=True)
def bag_weights_backward(
    _: Tensor, weight: Tensor, ids: Tensor, offsets: Tensor, *__: object
) -> Iterator[Rule]:
    return _bags(ids, offsets, weight.shape)
