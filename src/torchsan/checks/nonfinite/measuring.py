"""Reading the numbers of a tensor that turned out to hold a NaN or an Inf."""

import cmath
import math
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import dispatch
from torchsan.checks.nonfinite.evidence import NAN, Operand
from torchsan.core.ranges import comparable, is_measurable, range_of
from torchsan.findings.words import dtype_name

SUMMED = frozenset(
    (torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.complex128)
)
"""A sum finds a non-finite value fastest. In float16 it would overflow too often."""
FEW = 12
"""Up to so many numbers are read faster one by one than stacked."""


def is_finite(tensor: Tensor) -> bool:
    values = dispatch.stored_values(tensor)
    return values is None or not is_measurable(values) or all(map(math.isfinite, range_of(values)))


def looks_finite(values: Tensor) -> bool:
    """A sum can overflow on finite values, so False needs confirming."""
    if values.dtype not in SUMMED:
        return is_finite(values)
    return cmath.isfinite(dispatch.item(values.sum() if values.dim() else values))


def has_finite(tensor: Tensor) -> bool:
    values = dispatch.stored_values(tensor)
    return values is not None and bool(comparable(values).isfinite().any())


def whole_storage(values: Tensor) -> Tensor:
    return all_of(values.untyped_storage(), values.dtype)


def all_of(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def measured(name: str, values: Tensor) -> Operand:
    low, high = range_of(values) if is_measurable(values) else (None, None)
    return Operand(name, dtype_name(values.dtype), tuple(values.shape), low, high)


def offenders(values: Tensor, result: Operand) -> Tensor:
    values = comparable(values)
    return values.isnan() if NAN in result.holds else values.isinf()


def value_at(values: Tensor, shape: torch.Size, position: tuple[int, ...]) -> Any:
    """The element that a result of this shape pairs with `position`, if the shapes allow one."""
    pairs = zip(reversed(values.shape), reversed(shape), strict=False)
    if values.dim() > len(shape) or any(own not in (1, size) for own, size in pairs):
        return None
    return comparable(values.expand(shape)[position]).item()


def partial_norms(tensors: list[Tensor]) -> list[Tensor]:
    """Few one-element tensors, unread, whose L2 norm is that of all the `tensors`."""
    try:
        norms = dispatch.norms(tensors)
    except NotImplementedError:
        norms = dispatch.norms(list(map(comparable, tensors)))
    first = norms[0]
    if len(norms) > FEW and all(n.dtype is first.dtype and n.device == first.device for n in norms):
        return [torch.linalg.vector_norm(torch.stack(norms))]
    return norms
