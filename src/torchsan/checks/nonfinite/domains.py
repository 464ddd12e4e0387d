"""Ops that got a value which they are not defined for."""

import math

from torchsan.checks.nonfinite.evidence import NAN, Evidence
from torchsan.checks.nonfinite.infinities import overflow
from torchsan.checks.nonfinite.other_causes import OPTIMIZER_STATE
from torchsan.checks.nonfinite.table import cause
from torchsan.core.fault import Fault
from torchsan.findings.words import number

_NOT_POSITIVE = (
    "if it is data, fix or drop those samples; if the model computes it, make it positive with "
    "`F.softplus(x)` or `x.exp()`; for a variance or a distance, subtract before you square"
)


@cause("log log2 log10 log1p")
def _logarithm(e: Evidence) -> Fault | None:
    edge, x = -(e.op == "log1p"), e[0].least
    floor = f"-1 + {e.gap}" if edge else e.tiny
    if e.met_inf and x != -math.inf:
        return None
    if e.produced == NAN:
        rounded = f"only rounding took it there: use `torch.{e.op}(x.clamp(min={floor}))`"
        hint = rounded if e.only_by_rounding(edge) else _NOT_POSITIVE
        return outside(e, x, f"values above {edge}", hint)
    return Fault(
        "log-of-zero",
        f"`{e.op}` of {edge} is -inf",
        "if the argument is a softmax or a sigmoid, use `log_softmax` or `F.logsigmoid`, which "
        f"never reach 0; if it is another probability, use `torch.{e.op}(x.clamp(min={floor}))`; "
        f"if {edge} is real data, leave those entries out first, or take `torch.log1p` of counts",
    )


@cause("xlogy special_xlog1py")
def _weighted_logarithm(e: Evidence) -> Fault | None:
    if e.produced == NAN:
        return outside(
            e,
            e[1].least,
            "a second argument from 0 up",
            "if this is `kl_div`, its target must hold probabilities; pass `log_target=True` "
            "for log-probabilities",
        )
    return Fault(
        "log-of-zero",
        f"`{e.op}` takes the log of 0 with a weight that is not 0, which is {e.produced}",
        "an outcome with probability 0 did occur: work from logits, or keep probabilities above 0 "
        f"with `p.clamp(min={e.tiny})`",
    )


def outside(e: Evidence, value: float, domain: str, hint: str) -> Fault:
    shown = "its operand" if math.isnan(value) else f"{value:.9g}"
    return Fault("outside-domain", f"`{e.op}` of {shown} is {e.produced}: it takes {domain}", hint)


@cause("sqrt rsqrt")
def _root(e: Evidence) -> Fault | None:
    if e.produced != NAN:
        return by_zero(e, "`rsqrt` of 0 is inf") if e.op == "rsqrt" else None
    if e.phase == "optimizer":
        return outside(e, e[0].least, "values from 0 up", OPTIMIZER_STATE)
    rounded = f"only rounding took it there: use `x.clamp(min={e.tiny}).{e.op}()`"
    hint = rounded if e.op == "sqrt" and e.only_by_rounding(0) else _NOT_POSITIVE
    return outside(e, e[0].least, "values from 0 up", hint)


@cause("acos asin atanh erfinv")
def _inverse_on_unit_interval(e: Evidence) -> Fault:
    domain = (
        "values from -1 to 1" if e.op in ("acos", "asin") else "values strictly between -1 and 1"
    )
    hint = (
        f"use `torch.{e.op}(x.clamp(-1 + {e.gap}, 1 - {e.gap}))`, which keeps the gradient finite too"
        if e.only_by_rounding(-1, 1)
        else "it is too far off for rounding, so normalise it first: for a cosine, apply "
        "`F.normalize(v, dim=-1)` to both vectors; for a model's output, use `x.tanh()`"
    )
    return outside(e, e[0].largest, domain, hint)


@cause("acosh")
def _acosh(e: Evidence) -> Fault:
    hint = (
        f"only rounding took it there: use `x.clamp(min=1 + {e.gap})`"
        if e.only_by_rounding(1)
        else "it is too far off for rounding: if the model computes it, use `1 + F.softplus(x)`"
    )
    return outside(e, e[0].least, "values from 1 up", hint)


@cause("logit special_ndtri")
def _inverse_of_probability(e: Evidence) -> Fault:
    value = e[0].least if e[0].least <= 0 else e[0].largest
    hint = (
        f"use `p.clamp({e.gap}, 1 - {e.gap})`, or keep the logits"
        if e.only_by_rounding(0, 1)
        else "these are no probabilities: scale them to 0 to 1, or, if they are logits, drop this op"
    )
    return outside(e, value, "values strictly between 0 and 1", hint)


@cause("lgamma digamma polygamma")
def _gamma(e: Evidence) -> Fault | None:
    x = e["self"].least
    return (
        outside(
            e,
            x,
            "no 0 or negative whole number",
            "keep the argument above 0: `F.softplus(x) + 1e-6`",
        )
        if x <= 0
        else None
    )


@cause("pow")
def _power(e: Evidence) -> Fault | None:
    base, exponent = e["self"], e["exponent"]
    if e.produced == NAN and not e.met_inf:
        power = "" if exponent.value is None else f" {number(exponent.value)}"
        return Fault(
            "outside-domain",
            f"the negative base {number(base.least)} to the fractional power{power} is nan",
            f"only rounding took it there: use `x.clamp(min={e.tiny}) ** p`"
            if exponent.least > 0 and e.only_by_rounding(0)
            else "if the base should never be negative, make it positive with `F.softplus(x)`; to "
            "keep its sign, use `x.sign() * x.abs() ** p`",
        )
    if base.may_be_zero and exponent.least < 0:
        return by_zero(e, f"0 to the power {number(exponent.least)} is inf")
    return None


def by_zero(e: Evidence, message: str) -> Fault:
    if e.phase == "optimizer":
        hint = "a gradient of 0 needs an `eps` in the divisor: one above 0 that the dtype can hold"
    elif e.op in ("rsqrt", "pow"):
        hint = (
            "if it is a degree or a count, use `d.clamp(min=1)`; if it is a variance, add an eps "
            f"before the root, as in `var + {'1e-3' if e.result.dtype == 'float16' else '1e-5'}`"
        )
    elif e.produced == NAN:
        hint = (
            "find out why the divisor is 0 (an empty mask, a constant feature, a zero vector); if "
            "that can rightly happen, divide by `d.masked_fill(d == 0, 1)`, which gives 0 there"
        )
    else:
        hint = (
            "leave out the entries whose divisor is 0, with a mask: `x[d != 0] / d[d != 0]`. An eps "
            "or a clamp would only turn the inf into a huge value that swamps the others"
        )
    return Fault("division-by-zero", message, hint)


@cause("_fused_adam _fused_adamw _fused_adagrad")
def _fused_step(e: Evidence) -> Fault | None:
    return (
        by_zero(e, f"with `eps=0`, the step is {e.produced}") if e.options.get("eps") == 0 else None
    )


@cause("div floor_divide remainder fmod reciprocal addcdiv")
def _division(e: Evidence) -> Fault | None:
    top, bottom = {"reciprocal": (None, e[0]), "addcdiv": (e["tensor1"], e["tensor2"])}.get(
        e.op, (e[0], e[1])
    )
    if not bottom.may_be_zero or (e.met_inf and bottom.value != 0):
        return None
    # `x` in `x / tensor` is multiplied in after the reciprocal.
    dividend = None if top is None else 0 if e.produced == NAN and e.op == "div" else top.value
    return by_zero(
        e, f"{'a value' if dividend is None else number(dividend)} divided by 0 is {e.produced}"
    )


@cause(
    "linalg_cholesky_ex linalg_inv_ex _linalg_solve_ex linalg_solve_triangular triangular_solve"
    " cholesky_solve _linalg_slogdet linalg_lu_solve"
)
def _linear_algebra(e: Evidence) -> Fault | None:
    return (
        None
        if e.met_inf
        else Fault(
            "outside-domain",
            f"`{e.op.strip('_').removesuffix('_ex')}` gave {e.produced}: the matrix is singular",
            "if it is a covariance, add to its diagonal: `m + 1e-6 * torch.eye(len(m))`",
        )
    )


@cause("_weight_norm_interface")
def _weight_norm(e: Evidence) -> Fault | None:
    if e.met_inf or overflow(e, margin=0.5):
        return None
    return Fault(
        "division-by-zero",
        "`weight_norm` divides by the norm of a row of weights, which is 0",
        "start the weights at small random values; to start the layer at zero, set only their "
        "magnitude `g` to 0",
    )


@cause("native_layer_norm native_batch_norm native_group_norm _native_batch_norm_legit")
def _normalisation(e: Evidence) -> Fault | None:
    if e["running_var"].least < 0:
        return outside(
            e,
            e["running_var"].least,
            "a running variance from 0 up",
            "find the code that averages, loads or perturbs the buffers, and keep `running_var`"
            " positive",
        )
    if e.met_inf or overflow(e, margin=0.5):
        return None
    return Fault(
        "division-by-zero",
        f"`{e.op.strip('_').removeprefix('native_')}` divides by a spread of 0",
        "use an `eps` above 0",
    )
