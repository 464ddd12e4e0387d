"""Integers that wrap around or get rounded, and the signs that a program means them to."""

import math
from collections.abc import Iterable

import torch

from torchsan.checks.precision import dtypes
from torchsan.core.fault import Fault
from torchsan.findings.words import dtype_name, number

COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
LEFT_SHIFTS = frozenset(["bitwise_left_shift", "__lshift_", "__ilshift_"])
MODULAR_OPS = LEFT_SHIFTS | {
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "bitwise_not",
    "bitwise_right_shift",
    "__rshift_",
    "__irshift_",
    "remainder",
    "fmod",
}
"""Whoever gives a wrapped value to one of these wants its bits, not its size."""

_LARGE_MULTIPLIER = 1_000_000


def scrambles(multipliers: Iterable[int], *, again: bool) -> bool:
    """Hashes multiply by an odd number, which loses no bit: a large one, or over and over."""
    least = 3 if again else _LARGE_MULTIPLIER
    return any(each % 2 and each % 5**3 and abs(each) >= least for each in multipliers)


def _whole(value: float) -> float:
    return int(value) if math.isfinite(value) and abs(value) < 2**53 else value


def _valid(dtype: torch.dtype) -> str:
    low, high = dtypes.span(dtype)
    return f"{dtype_name(dtype)} (valid: {low} to {high})"


def _details(exact: float, got: float, dtype: torch.dtype) -> dict[str, object]:
    limit = dtypes.span(dtype)[exact > 0]
    return {"dtype": dtype_name(dtype), "value": _whole(exact), "result": got, "limit": limit}


def wraparound(op: str, exact: float, got: int, dtype: torch.dtype) -> Fault:
    wider = "double" if dtype is torch.int64 else "long"
    return Fault(
        "integer-wraparound",
        f"`{op}` gives {number(_whole(exact))}, which wraps around to {got} in {_valid(dtype)}",
        f"widen an operand before the arithmetic, as in `x.{wider}()`: a cast of the result "
        "comes too late",
        details=_details(exact, got, dtype),
        severity="warning",
    )


def compared_beyond(op: str, constant: int, dtype: torch.dtype) -> Fault:
    """`== -1` is a common way to find 255, so only an ordering is a warning."""
    low, high = dtypes.span(dtype)
    got = (constant - low) % (high - low + 1) + low
    return Fault(
        "integer-wraparound",
        f"the constant {constant} wraps around to {got} when it is compared with {_valid(dtype)}",
        "widen the tensor before the comparison, as in `x.long()`",
        details=_details(constant, got, dtype),
        severity="note" if op in ("eq", "ne") else "warning",
    )


def cast_out_of_range(exact: float, got: int, dtype: torch.dtype, *, from_float: bool) -> Fault:
    low, high = dtypes.span(dtype)
    if not math.isfinite(exact):
        hint = "no integer stands for nan or inf: drop or replace those entries before the cast"
    elif from_float:
        hint = (
            "scale the values into the range, or use a wider dtype; if they should saturate, as "
            f"pixels and samples do, write `x.clamp({low}, {high})` before the cast"
        )
    else:
        hint = "keep these values in a dtype that holds them, such as `torch.int64`"
    return Fault(
        "lossy-cast",
        f"{number(_whole(exact))} becomes {got} in a cast to {_valid(dtype)}",
        hint,
        details=_details(exact, got, dtype),
        severity="warning",
    )


def rounded(exact: float | None, got: float, dtype: torch.dtype) -> Fault:
    """`exact` is None for a number that was rounded on its way in from Python."""
    name, end = dtype_name(dtype), dtypes.whole_numbers_end(dtype)
    if exact is None:
        what = f"{number(_whole(got))} has lost its last digits"
    else:
        what = f"{exact:.15g} becomes {got:.15g}"
    if dtype in dtypes.SIXTEEN_BIT:
        hint = (
            "keep positions, counts and ids in int64 or float32, outside autocast, and cast only "
            "what is computed from them"
        )
    else:
        hint = (
            "keep ids in an int64 tensor of their own; from times and other large numbers, "
            "subtract the first one before the cast"
        )
    return Fault(
        "lossy-cast",
        f"{what} in {name}, which holds every integer only up to {end}",
        hint,
        details={
            "dtype": name,
            "value": _whole(got if exact is None else exact),
            "result": got,
            "limit": end,
        },
        severity="warning",
    )
