"""Where a 16-bit result rounds to 0 or to 1. That is no fault, until a NaN or Inf comes of it."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan.checks.precision import dtypes, float_faults
from torchsan.checks.precision.lost import LostValue
from torchsan.checks.precision.runs import Run, ends, first, share_of
from torchsan.core.monitor import Monitor

MAY_UNDERFLOW = frozenset(
    [
        "pow",
        "mul",
        "div",
        "addcmul",
        "prod",
        "cumprod",
        "var",
        "var_mean",
        "exp",
        "_softmax",
        "sigmoid",
    ]
)
MAY_SATURATE = frozenset(["sigmoid", "tanh", "_softmax", "exp", "rsub"])
"""They come close to 1, and `1 - p` then is 0."""
MOST_ELEMENTS = 1 << 20
"""Healthy programs underflow too, so the true values of a larger result are not worth keeping."""


class Underflow(NamedTuple):
    cause: LostValue | None
    """None for values that only lost digits, and are kept in case a repair needs them."""


def may_start(monitor: Monitor, run: Run) -> bool:
    """Gradients, an optimizer's moments and a few of any model's weights underflow all the time."""
    if (
        not run.outputs
        or run.outputs[0].numel() > MOST_ELEMENTS
        or monitor.thread.phase() != "forward"
    ):
        return False
    actual = run.outputs[0]
    if run.name == "_to_copy":
        source = run.operands[0]
        return (
            actual.dtype is torch.float16
            and source.dtype is torch.float32
            and ends(source)[0] >= 0
            and bool(actual.count_nonzero() < source.count_nonzero())
        )
    if actual.dtype is torch.float16 and run.name in MAY_UNDERFLOW:
        return True
    return actual.dtype in dtypes.SIXTEEN_BIT and run.name in MAY_SATURATE


def is_at_edge(run: Run) -> bool:
    """Whether a result holds a NaN, an Inf or a 0, or ends at 1. Far cheaper than a second run."""
    for output in run.outputs:
        if output.dtype in dtypes.FLOATS:
            least, most = ends(output.abs())
            if least == 0 or most == 1 or not math.isfinite(most):
                return True
    return False


def decides(run: Run) -> bool:
    """Whether the op picks the largest of values that have all become 0."""
    return run.name in ("argmax", "max", "topk") and not run.operands[0].any()


def carried_cause(run: Run) -> LostValue | None:
    return next((each.cause for each in run.causes(Underflow) if each.cause), None)


def cause_in(monitor: Monitor, run: Run, actual: Tensor, true: Tensor) -> LostValue | None:
    gone = (actual == 0) & (true != 0)
    if run.name in MAY_SATURATE:
        gone |= (actual.abs() == 1) & (true.abs() < 1)
    if actual.dtype not in dtypes.SIXTEEN_BIT or not gone.any():
        return None
    exact, got = first(gone, true, actual)
    fault = float_faults.vanishing_value(run.name, exact, got, actual.dtype)
    fault = dataclasses.replace(fault, label=share_of(gone, "round away"))
    return LostValue.here(monitor, run, fault, is_margin=True)
