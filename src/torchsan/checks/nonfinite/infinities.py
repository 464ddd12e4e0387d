"""The causes that any op can have: it overflowed, or it computed with an Inf."""

import math

import torch

from torchsan.checks.nonfinite.evidence import NAN, Evidence
from torchsan.core.fault import Fault
from torchsan.findings.words import number


def infinite_arithmetic(e: Evidence) -> Fault | None:
    if e.produced != NAN or not e.met_inf:
        return None
    forms = {
        "mul": "0 * inf",
        "add": "inf - inf",
        "sub": "inf - inf",
        "rsub": "inf - inf",
        "div": "inf / inf",
    }
    return Fault(
        "infinite-arithmetic",
        f"{forms.get(e.op, f'`{e.op}` of an infinite value')} is nan",
        "replace the infinite entries before this line, as in `x.masked_fill(x.isinf(), 0)`, or "
        "build the mask from `torch.finfo(x.dtype).min`; masking the result afterwards leaves the "
        "nan in the gradient",
    )


_EXPONENTIALS = frozenset(["exp", "exp2", "expm1", "sinh", "cosh"])


def overflow(e: Evidence, margin: float = 0.25) -> Fault | None:
    """A NaN counts only if an operand is beyond the dtype's limit to the power `margin`."""
    limit = torch.finfo(getattr(torch, e.result.dtype)).max
    biggest = max(
        (each.largest for each in e.operands if math.isfinite(each.largest)), key=abs, default=0
    )
    if e.produced == NAN and abs(biggest) < limit**margin:
        return None
    if e.op in _EXPONENTIALS:
        hint = (
            f"`exp` overflows above {math.log(limit):.1f}. Stay in log space (`logsumexp`, "
            "`log_softmax`, `F.softplus`), scale the inputs down, or bound the argument before "
            "this line, as in `x.clamp(max=20)`; a later `torch.where` does not protect the gradient"
        )
    else:
        hint = "scale the inputs down or normalise them, and take a long product as a sum of logs"
    operand = f" of {number(biggest)}" if biggest else ""
    return Fault(
        "overflow",
        f"`{e.op}`{operand} overflows: the largest {e.result.dtype} is {number(limit)}",
        hint,
        details={"limit": limit},
    )
