"""Rounding that is no longer small: lost addends, and ops that stray from a wider dtype."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from torchsan.checks.precision import dtypes
from torchsan.core.fault import Fault
from torchsan.findings import Remark
from torchsan.findings.words import counted, dtype_name, number

Accumulator = Literal["sum", "weights", "state"]

_LOST = {
    "sum": (
        "what was added to this running sum",
        "keep the sum in a wider dtype: `total += x.item()`, or start it as a float64 tensor",
    ),
    "weights": (
        "the updates to the weights",
        "keep the parameters in float32, and get the speed from `torch.autocast`",
    ),
    "state": (
        "the updates to this value",
        "keep the value that is updated, such as a moving average, in float32",
    ),
}


def lost_update(
    kind: Accumulator, share: float, steps: int, total: float, addend: float, dtype: torch.dtype
) -> Fault:
    """`total` and `addend` are one pair that rounding swallowed."""
    name, gap = dtype_name(dtype), dtypes.spacing(total, dtype)
    what, hint = _LOST[kind]
    return Fault(
        "lost-update",
        f"{name} rounded away {share:.0%} of {what} in {counted(steps, 'step')}: adding "
        f"{addend:.3g} to {number(total)} changes nothing, as {name} values lie "
        f"{gap:.3g} apart there",
        hint,
        details={"dtype": name, "value": addend, "total": total, "limit": gap, "share": share},
        severity="warning",
    )


def stalled_sum(op: str, exact: float, got: float, dtype: torch.dtype) -> Fault:
    name, gap = dtype_name(dtype), dtypes.spacing(got, dtype)
    return Fault(
        "lost-update",
        f"`{op}` adds up to {number(got)} in place of {number(exact)}: it rounds after each "
        f"addend, and {name} values lie {gap:.3g} apart there",
        "add into a float32 tensor, and cast the result",
        details={"dtype": name, "value": exact, "total": got, "limit": gap},
        severity="warning",
    )


class ModuleError(NamedTuple):
    module: str
    op: str
    dtype: str
    roundings: float
    """The op's largest error, in units of its dtype's rounding."""


def strayed(
    op: str,
    exact: float,
    got: float,
    dtype: torch.dtype,
    wide: torch.dtype,
    worst: Sequence[ModuleError],
) -> Fault:
    name, wide_name = dtype_name(dtype), dtype_name(wide)
    width = max(len(row.module) for row in worst)
    table = "\n".join(
        f"{row.module:<{width}}  {row.roundings:>7.3g} x {row.dtype}'s rounding, in `{row.op}`"
        for row in worst
    )
    return Fault(
        "shadow-mismatch",
        f"`{op}` gives {number(got)} in {name}, and {number(exact)} in {wide_name} from the same "
        "operands",
        f"run this op in {wide_name}, and cast its result back if that fits",
        details={
            "dtype": name,
            "value": exact,
            "result": got,
            "limit": torch.finfo(dtype).eps,
            "modules": [row._asdict() for row in worst],
        },
        severity="warning",
        remarks=(Remark("worst modules", table),),
    )
