"""Constants and results beyond the range of a float dtype."""

import torch

from torchsan.checks.precision import dtypes
from torchsan.core.fault import Fault
from torchsan.findings.words import dtype_name, number
from torchsan.logs import wordings

_SUMS_OF_PRODUCTS = (
    "if these are attention scores, scale before the product (`(q * scale) @ k.mT`) or use "
    "`F.scaled_dot_product_attention`; otherwise run this layer in float32, or the model in "
    "bfloat16, which has float32's range"
)
_SQUARES = (
    "compute the whole expression from `x.float()`, and cast only its result back with "
    "`.to(x.dtype)`"
)
_SUMS = "add up in float32, as in `x.sum(dtype=torch.float32)`, and divide before you cast back"
_CASTS = "scale the values into the range before the cast, or keep them in the wider dtype"
_OVERFLOW_HINTS = {
    op: hint
    for ops, hint in {
        "mm bmm addmm baddbmm mv dot convolution": _SUMS_OF_PRODUCTS,
        "sum cumsum index_add scatter_add": _SUMS,
        "exp expm1": "subtract the maximum first, as `softmax` and `logsumexp` do, or use float32",
        "_to_copy copy": _CASTS,
    }.items()
    for op in ops.split()
}

_VANISHING_HINTS = {
    "_softmax": "take logarithms from `log_softmax`, or write `softmax(x, dim, dtype=torch.float32)`",
    "sigmoid": "work from the logits, with `F.logsigmoid` or `F.binary_cross_entropy_with_logits`, "
    "or write `x.float().sigmoid()`",
    "prod": "add up logarithms in place of the product, as in `p.float().log().sum()`",
    "_to_copy": "keep these values in float32",
}


def refused_dtype(error: Exception) -> torch.dtype | None:
    """The dtype that PyTorch says a number does not fit in, if that is what `error` says."""
    found = wordings.read_error("constant", str(error))
    return getattr(torch, str(found["dtype"]), None) if found else None


def constant_overflow(value: float | None, dtype: torch.dtype) -> Fault:
    name, (low, high) = dtype_name(dtype), dtypes.span(dtype)
    end = "max" if value is not None and value > 0 else "min"
    if dtype.is_floating_point:
        hint = (
            f"if it is a mask or a bound, write `torch.finfo(x.dtype).{end}`, where `x` is the "
            "tensor that it goes into: that fits under autocast too"
        )
    else:
        hint = f"convert the tensor to a wider dtype first, or write `torch.iinfo(x.dtype).{end}`"
    subject = "a constant" if value is None else f"the constant {number(value)}"
    return Fault(
        "constant-overflow",
        f"{subject} does not fit in {name} (valid: {number(low)} to {number(high)})",
        hint,
        details={"dtype": name, "limit": high, **({} if value is None else {"value": value})},
    )


def vanishing_eps(eps: float, dtype: torch.dtype, *, in_optimizer: bool) -> Fault:
    name, edge = dtype_name(dtype), dtypes.collapses_to(eps, dtype)
    if edge:
        limit = edge * (1 - torch.finfo(dtype).eps / 2)
        message = (
            f"the bound {eps:.12g} rounds to {edge} in {name}, whose nearest value is "
            f"{number(limit)}, so values can still reach {edge}"
        )
    else:
        limit = dtypes.smallest(dtype)
        message = (
            f"the eps {number(eps)} rounds to 0 in {name}, whose smallest value above 0 is "
            f"{number(limit)}, so values can still reach 0"
        )
    if in_optimizer:
        hint = (
            "keep the parameters in float32, and get the speed from `torch.autocast` with a "
            "`GradScaler`. Neither `--fix` nor a slightly larger eps fixes this: the squared "
            f"gradients vanish in {name} too, and the run would diverge"
        )
    else:
        hint = _SQUARES
    details = {"dtype": name, "value": eps, "limit": limit}
    return Fault("vanishing-eps", message, hint, f"{eps:.12g} is {edge or 0} here", details)


def vanishing_value(op: str, true: float, got: float, dtype: torch.dtype) -> Fault:
    """`got` is 0, 1 or -1, from which `true` keeps a distance."""
    name = dtype_name(dtype)
    subject = "a cast" if op in ("_to_copy", "copy") else f"`{op.strip('_')}`"
    if got:
        limit = got * (1 - torch.finfo(dtype).eps / 2)
        what = f"{true:.8g}, which rounds to {got:g} in {name}, whose nearest value is"
    else:
        limit = dtypes.smallest(dtype)
        what = f"{true:.3g}, which underflows to 0 in {name}, whose smallest value above 0 is"
    return Fault(
        "vanishing-value",
        f"{subject} gives {what} {number(limit)}",
        _VANISHING_HINTS.get(op, _SQUARES),
        details={"dtype": name, "value": true, "result": got, "limit": limit},
    )


def vanishing_gradient(true: float) -> Fault:
    limit = dtypes.smallest(torch.float16)
    return Fault(
        "vanishing-value",
        f"gradients of {abs(true):.3g} and less underflow to 0 in float16, whose smallest value "
        f"above 0 is {number(limit)}, so the optimizer gets mostly zeros",
        "scale the loss with a `torch.amp.GradScaler`, or use bfloat16, which has float32's range",
        details={"dtype": "float16", "value": true, "result": 0, "limit": limit},
    )


def overflow(op: str, value: float | None, dtype: torch.dtype) -> Fault:
    """`value` is what a wider dtype gives, where that is known."""
    name, limit = dtype_name(dtype), dtypes.span(dtype)[1]
    subject = "a cast" if op in ("_to_copy", "copy") else f"`{op.strip('_')}`"
    if value is not None and abs(value) > limit:
        what = f"{subject} gives {number(value)}, which overflows {name}"
    else:
        what = f"{subject} overflows {name}"
    return Fault(
        "dtype-overflow",
        f"{what} (valid: {number(-limit)} to {number(limit)})",
        _OVERFLOW_HINTS.get(op, _SQUARES),
        details={"dtype": name, "limit": limit, **({} if value is None else {"value": value})},
    )
