"""Ops whose value is finite where their derivative is not."""

from torchsan.checks.nonfinite.evidence import Evidence
from torchsan.core.fault import Fault

_AT_ZERO = "add a small number under the root: `torch.sqrt(x + {tiny})`"
_MASK_FIRST = (
    "; if a `torch.where` or a mask drops these entries later, their gradient is still computed, "
    "so give the op safe values first"
)
_INSIDE_UNIT = "keep the argument strictly inside: `x.clamp(-1 + {gap}, 1 - {gap})`"
_DISTINCT = (
    "start away from such a matrix (the identity is one) by adding a little noise, or use a "
    "parametrisation that needs no decomposition"
)
_SAFE_DIVISOR = (
    "if a `torch.where` or a mask drops these entries later, their gradient is still computed, so "
    "divide by `d.masked_fill(d == 0, 1)`; otherwise leave out those whose divisor is near 0"
)
_NO_SPREAD = "use `torch.sqrt(x.var(...) + {tiny})`"
_OFF_ORIGIN = "move the point off the origin, as in `x + {tiny}`"

# Node name: the op as users write it, where its derivative fails, and the fix.
_SINGULAR = {
    "Sqrt": ("sqrt", "at 0", _AT_ZERO + _MASK_FIRST),
    "Rsqrt": ("rsqrt", "near 0", "add a larger number under the root: `torch.rsqrt(x + {gap})`"),
    "Pow": (
        "a power",
        "at a base of 0 or below",
        "keep the base above 0: `(x + {tiny}) ** p`" + _MASK_FIRST,
    ),
    "Acos": ("acos", "at -1 and 1", _INSIDE_UNIT),
    "Asin": ("asin", "at -1 and 1", _INSIDE_UNIT),
    "Acosh": ("acosh", "at 1", "keep the argument above 1: `x.clamp(min=1 + {gap})`"),
    "Atan": ("atan2", "at (0, 0)", _OFF_ORIGIN),
    "Hypot": ("hypot", "at (0, 0)", _OFF_ORIGIN),
    "Angle": ("angle", "at 0", _OFF_ORIGIN),
    "Log": ("log", "at 0", "keep the argument above 0: `x.clamp(min={tiny})`" + _MASK_FIRST),
    "Xlogy": ("xlogy", "at 0", "keep the arguments above 0: `p.clamp(min={tiny})`"),
    "Div": (
        "a division",
        "for a divisor near 0",
        _SAFE_DIVISOR,
    ),
    "Reciprocal": ("1 / x", "near 0", _SAFE_DIVISOR),
    "Std": ("std", "when all values are equal", _NO_SPREAD),
    "StdMean": ("std_mean", "when all values are equal", _NO_SPREAD),
    "LinalgVectorNorm": ("a norm", "at 0", "use `torch.sqrt(x.square().sum(...) + {tiny})`"),
    "LinalgSvd": ("svd", "when two singular values are equal, or one is 0", _DISTINCT),
    "LinalgEigh": ("eigh", "when two eigenvalues are equal", _DISTINCT),
    "LinalgEig": ("eig", "when two eigenvalues are equal", _DISTINCT),
    "LinalgQr": ("qr", "for a matrix of deficient rank", _DISTINCT),
    "Logsumexp": (
        "logsumexp",
        "for a row that is all -inf",
        "fill with a large finite number, such as `{low}`, in place of -inf",
    ),
    "Logaddexp": (
        "logaddexp",
        "when both operands are -inf",
        "fill with a large finite number, such as `{low}`, in place of -inf",
    ),
    "Logcumsumexp": (
        "logcumsumexp",
        "at -inf",
        "fill with a large finite number, such as `{low}`, in place of -inf",
    ),
}
HUGE = 1e12
"""A gradient of this size overflows for its own sake, whichever op it passes."""


def explain(evidence: Evidence) -> Fault | None:
    if evidence.node not in _SINGULAR:
        return None
    has_zero = any(each.value == 0 for each in evidence.operands)
    if evidence.result.dtype == "float16" and not has_zero and not evidence.met_inf:
        return None
    if (
        not has_zero
        and abs(evidence[0].largest) > HUGE
        and evidence.node not in ("Div", "Rsqrt", "Reciprocal")
    ):
        return None
    op, where, hint = _SINGULAR[evidence.node]
    low = "-1e4" if evidence.result.dtype == "float16" else "-1e30"
    name = op if " " in op else f"`{op}`"
    return Fault(
        "infinite-gradient",
        f"the gradient of {name} is {evidence.produced}: it has no finite derivative {where}",
        hint.format(tiny=evidence.tiny, gap=evidence.gap, low=low),
    )
