"""Ops that read or write a tensor at given indices."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchsan.checks.index import index_causes
from torchsan.checks.index.offence import INDEX_DTYPES
from torchsan.checks.index.ranges import InRange, Use
from torchsan.core.preconditions import Rule, precondition

aten = torch.ops.aten

MASK_DTYPES = frozenset({torch.bool, torch.uint8})

ALONG_DIM = Use("dimension {dim} of a tensor of shape {shape}", index_causes.INDEX)
FROM_EITHER_END = replace(ALONG_DIM, wraps=True)
# The CPU takes these indices modulo the size, and so returns the wrong element.
TAKEN_ALONG = replace(FROM_EITHER_END, cpu_raises=False)
FLAT = Use("a tensor with {size}", index_causes.INDEX)
FLAT_FROM_EITHER_END = replace(FLAT, wraps=True)
UNPOOLED = Use("an unpooled plane with {size}", index_causes.UNPOOL)
SORTER = Use("a sorted sequence with {size}", index_causes.SORTER, noun=("sorter index", "indices"))


def _along(tensor: Tensor, dim: int, index: Tensor, use: Use) -> Iterable[Rule]:
    shape = tensor.shape or (1,)
    if index.dtype not in INDEX_DTYPES or not index.numel() or not -len(shape) <= dim < len(shape):
        return ()
    dim %= len(shape)
    if 0 in shape and 0 in (*shape[:dim], *shape[dim + 1 :]):
        return ()  # Every slice is empty, so none is read.
    return (InRange(index, shape[dim], use, shape, dim),)


def _within(bound: int, index: Tensor, use: Use) -> Iterable[Rule]:
    if index.dtype is not torch.int64 or not index.numel():
        return ()
    return (InRange(index, bound, use, on_host=use is SORTER),)


def _as_index_put(tensor: Tensor) -> bool:
    """CUDA's deterministic writes go through `index_put_`, which counts from either end."""
    return tensor.is_cuda and torch.are_deterministic_algorithms_enabled()


@precondition(
    *(aten.index_select.default, aten.index_select.out),
    *(aten.index_reduce.default, aten.index_reduce.out, aten.index_reduce_.default),
)
def slices(tensor: Tensor, dim: int, index: Tensor, *_: object, **__: object) -> Iterable[Rule]:
    return _along(tensor, dim, index, ALONG_DIM) if index.dim() <= 1 else ()


@precondition(
    *(aten.index_add.default, aten.index_add.out, aten.index_add_.default),
    *(aten.index_copy.default, aten.index_copy.out, aten.index_copy_.default),
)
def written(tensor: Tensor, dim: int, index: Tensor, *_: object, **__: object) -> Iterable[Rule]:
    return (filled if _as_index_put(tensor) else slices)(tensor, dim, index)


@precondition(
    *(aten.index_fill.int_Scalar, aten.index_fill.int_Scalar_out, aten.index_fill_.int_Scalar),
    *(aten.index_fill.int_Tensor, aten.index_fill.int_Tensor_out, aten.index_fill_.int_Tensor),
)
def filled(tensor: Tensor, dim: int, index: Tensor, *_: object, **__: object) -> Iterable[Rule]:
    return _along(tensor, dim, index, FROM_EITHER_END) if index.dim() <= 1 else ()


@precondition(
    *(aten.gather.default, aten.gather.out),
    *(aten.scatter.src, aten.scatter.src_out, aten.scatter_.src),
    *(aten.scatter.value, aten.scatter.value_out, aten.scatter_.value),
    *(aten.scatter.reduce, aten.scatter.reduce_out, aten.scatter_.reduce),
    *(aten.scatter.value_reduce, aten.scatter.value_reduce_out, aten.scatter_.value_reduce),
    *(aten.scatter_add.default, aten.scatter_add.out, aten.scatter_add_.default),
    *(aten.scatter_reduce.two, aten.scatter_reduce.two_out, aten.scatter_reduce_.two),
)
def elements(
    tensor: Tensor, dim: int, index: Tensor, source: object = None, *rest: object, **options: object
) -> Iterable[Rule]:
    if (index.dim() or 1) != (tensor.dim() or 1):
        return ()
    reduce = rest[0] if rest else options.get("reduce", "sum")
    # With more dimensions the index is flattened first, and a negative one hits another row.
    is_put = isinstance(source, Tensor) and tensor.dim() == 1 and reduce in ("sum", "add", "mean")
    wraps = is_put and _as_index_put(tensor)
    return _along(tensor, dim, index, FROM_EITHER_END if wraps else ALONG_DIM)


@precondition(aten.take_along_dim.default, aten.take_along_dim.out)
def taken_along(
    tensor: Tensor, index: Tensor, dim: int | None = None, **_: object
) -> Iterable[Rule]:
    if dim is None:
        return _within(tensor.numel(), index, FLAT)
    if index.dim() != tensor.dim() or index.dtype is not torch.int64:
        return ()
    return _along(tensor, dim, index, TAKEN_ALONG)


@precondition(aten.take.default, aten.take.out, aten.put.default, aten.put.out, aten.put_.default)
def flat(tensor: Tensor, index: Tensor, *_: object, **__: object) -> Iterable[Rule]:
    return _within(tensor.numel(), index, FLAT_FROM_EITHER_END)


@precondition(
    *(aten.index.Tensor, aten.index.Tensor_out),
    *(aten.index_put.default, aten.index_put.out, aten.index_put_.default),
    *(aten._index_put_impl.default, aten._index_put_impl.out, aten._index_put_impl_.default),
)
def subscript(
    tensor: Tensor, indices: Sequence[Tensor | None], *_: object, **__: object
) -> Iterable[Rule]:
    shape = tensor.shape
    by_dim: dict[int, Tensor] = {}
    masks = []
    dim = 0
    for index in indices:
        if index is None:
            dim += 1
        elif index.dtype in MASK_DTYPES:
            masks.append(index)
            dim += index.dim()
        elif index.dtype in INDEX_DTYPES and index.numel():
            by_dim[dim] = index
            dim += 1
        else:
            return ()  # The indices broadcast together: with an empty one, none is read.
    if not by_dim or dim > len(shape):
        return ()
    if 0 in shape and any(size == 0 and at not in by_dim for at, size in enumerate(shape)):
        return ()
    if masks and _selects_nothing(masks, by_dim.values()):
        return ()
    return [InRange(index, shape[at], FROM_EITHER_END, shape, at) for at, index in by_dim.items()]


def _selects_nothing(masks: Iterable[Tensor], indices: Iterable[Tensor]) -> bool:
    """Whether a mask without a true element broadcasts the indices away. The kernel syncs too."""
    broadcast = all(index.shape[-1:] in ((), (1,)) for index in indices)
    return broadcast and not all(mask.any() for mask in masks)


@precondition(
    *(aten.max_unpool2d.default, aten.max_unpool2d.out),
    *(aten.max_unpool3d.default, aten.max_unpool3d.out),
)
def unpooled(
    tensor: Tensor, index: Tensor, output_size: Sequence[int], *_: object, **__: object
) -> Iterator[Rule]:
    if index.shape == tensor.shape and all(size > 0 for size in output_size):
        yield from _within(math.prod(output_size), index, UNPOOLED)


@precondition(
    *(aten.searchsorted.Tensor, aten.searchsorted.Tensor_out),
    *(aten.searchsorted.Scalar, aten.searchsorted.Scalar_out),
)
def sorted_by(
    sequence: Tensor, *_: object, sorter: Tensor | None = None, **__: object
) -> Iterator[Rule]:
    if sorter is not None and sorter.dim() and sorter.shape == sequence.shape:
        yield from _within(sequence.shape[-1], sorter, SORTER)
