"""Tells from the dtypes alone that no observer wants a call, which spares nearly every op a `Run`."""

import functools
from typing import Any

import torch

from torchsan._compat.ops import CASTS
from torchsan.checks.precision.integer_faults import LEFT_SHIFTS
from torchsan.checks.precision.rounded import PROMOTERS
from torchsan.checks.precision.wraps import MAY_WRAP_INT64

Dtypes = tuple[torch.dtype | None, ...]

_EXACT = frozenset((None, torch.bool, torch.float64, torch.complex128))
_WIDE = _EXACT | {torch.float32, torch.complex64, torch.int64}
_OF_INT64 = PROMOTERS | MAY_WRAP_INT64 | LEFT_SHIFTS


def dtypes_of(args: Any, kwargs: dict[str, Any]) -> Dtypes:
    """Of the operands in their order, with None for other arguments; last, the one asked for."""
    found: list[torch.dtype | None] = []
    for each in (*args, *kwargs.values()) if kwargs else args:
        if type(each) is list or type(each) is tuple:
            found += {getattr(item, "dtype", None) for item in each}
        elif type(each) is int:
            found.append(torch.uint64 if each >= 1 << 63 else None)
        else:
            found.append(each if type(each) is torch.dtype else getattr(each, "dtype", None))
    return (*found, kwargs.get("dtype"))


@functools.lru_cache(maxsize=4096)
def may_be_wanted(name: str, dtypes: Dtypes) -> bool:
    """Of a call whose operands carry no lost values."""
    present = set(dtypes)
    if not present <= _WIDE:
        return True
    if name in CASTS:
        first, second, *_ = *dtypes, None
        source, target = (second, first) if name == "copy" else (first, dtypes[-1] or first)
        return not (source in (target, torch.bool) or target in _EXACT)
    if torch.float32 in present and name in ("add", "sub", "arange"):
        return True
    return torch.int64 in present and name in _OF_INT64
