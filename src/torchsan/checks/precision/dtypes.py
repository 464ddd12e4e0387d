"""What each dtype can hold."""

import functools
import math

import torch

from torchsan.core.ranges import INTEGERS as INTEGERS

SIXTEEN_BIT = frozenset((torch.float16, torch.bfloat16))
FLOATS = SIXTEEN_BIT | {torch.float32, torch.float64}
WRAPPING = INTEGERS | {torch.uint16, torch.uint32}
"""With the dtypes that have few kernels, and serve to store pixels and tokens."""


@functools.cache
def span(dtype: torch.dtype) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


@functools.cache
def whole_numbers_end(dtype: torch.dtype) -> int:
    """Up to here a float dtype holds every integer."""
    return round(2 / torch.finfo(dtype).eps)


def smallest(dtype: torch.dtype) -> float:
    """The smallest value above 0."""
    info = torch.finfo(dtype)
    return info.smallest_normal * info.eps


def spacing(value: float, dtype: torch.dtype) -> float:
    """The gap between `value` and its neighbour further from 0."""
    exponent = math.frexp(value)[1] - 1
    return max(math.ldexp(torch.finfo(dtype).eps, exponent) if value else 0, smallest(dtype))


def collapses_to(constant: float, dtype: torch.dtype) -> int | None:
    """0, 1 or -1, if `constant` keeps a margin from that number which the dtype rounds away."""
    if 0 < abs(constant) <= smallest(dtype) / 2:
        return 0
    if 0 < 1 - abs(constant) <= torch.finfo(dtype).eps / 4:
        return 1 if constant > 0 else -1
    return None
