"""Reading the numbers of a tensor that turned out to hold a NaN or an Inf."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import dispatch
from torchsan.checks.nonfinite.evidence import NAN, Operand
from torchsan.findings.words import dtype_name

SUMMED = frozenset(
    (torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.complex128)
)
"""A sum finds a non-finite value fastest. In float16 it would overflow too often."""
FLOAT8 = frozenset((torch.float8_e4m3fn, torch.float8_e5m2))
SCANNED = SUMMED | FLOAT8 | {torch.float16}
FEW = 12
"""Up to so many numbers are read faster one by one than stacked."""
_ORDERED = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def comparable(values: Tensor) -> Tensor:
    """Real numbers that are non-finite exactly where `values` are."""
    if values.is_complex():
        return values.real / 2 + values.imag / 2
    return values.float() if values.dtype in FLOAT8 else values


def ends(values: Tensor) -> list[Tensor]:
    """The minimum and the maximum, unread. Both are NaN if any value is."""
    measurable = values.numel() and (values.dtype in SCANNED or values.dtype in _ORDERED)
    return list(comparable(values).aminmax()) if measurable else []


def is_finite(tensor: Tensor) -> bool:
    values = dispatch.stored_values(tensor)
    return values is None or all(math.isfinite(end.item()) for end in ends(values))


def all_of(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def outline(name: str, tensor: Tensor) -> Operand:
    shape = () if tensor.is_nested else tuple(tensor.shape)
    return Operand(name, dtype_name(tensor.dtype), shape)


def measured(name: str, values: Tensor) -> Operand:
    low, high = [end.item() for end in ends(values)] or (None, None)
    return Operand(name, dtype_name(values.dtype), tuple(values.shape), low, high)


def of_number(name: str, value: float) -> Operand:
    return Operand(name, type(value).__name__, None, value, value, value)


def offenders(values: Tensor, result: Operand) -> Tensor:
    values = comparable(values)
    return values.isnan() if NAN in result.holds else values.isinf()


def first_position(bad: Tensor) -> tuple[int, ...]:
    flat = int(bad.flatten().to(torch.uint8).argmax())
    position = []
    for size in reversed(bad.shape):
        flat, index = divmod(flat, size)
        position.append(index)
    return tuple(reversed(position))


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
