"""Why an op gave NaN or Inf, for each kind of op."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from torchsan.checks.fault import Fault
from torchsan.checks.nonfinite import derivatives
from torchsan.checks.nonfinite.evidence import NAN, NEG_INF, Evidence
from torchsan.findings.words import number

Cause = Callable[[Evidence], Fault | None]

_CAUSES: dict[str, Cause] = {}


def cause(ops: str) -> Callable[[Cause], Cause]:
    def file(explain: Cause) -> Cause:
        for op in ops.split():
            if _CAUSES.setdefault(op, explain) is not explain:
                raise ValueError(f"{op} already has a cause")
        return explain

    return file


def explain(evidence: Evidence) -> Fault:
    specific = _CAUSES.get(evidence.op)
    return (
        derivatives.explain(evidence)
        or (specific and specific(evidence))
        or _infinite_arithmetic(evidence)
        or _overflow(evidence)
        or Fault(
            "nonfinite-result",
            f"`{evidence.op}` gave {evidence.bore} from finite operands",
            f"look at the operands above: `{evidence.op}` is not defined for them, or an "
            f"intermediate result is too large for {evidence.result.dtype}",
        )
    )


@cause("log log2 log10 log1p")
def _logarithm(e: Evidence) -> Fault | None:
    edge, x = -(e.op == "log1p"), e[0].least
    if e.met_inf and x != -math.inf:
        return None
    if e.bore == NAN:
        return _outside(
            e,
            x,
            f"values above {edge}",
            "make the argument positive by construction, "
            "with `F.softplus` or `exp`; if it is below only by rounding, use `x.clamp(min=1e-8)`",
        )
    return Fault(
        "log-of-zero",
        f"`{e.op}` of {edge} is -inf",
        "if the argument is a softmax or a sigmoid, use `log_softmax` or `F.logsigmoid`, which "
        f"never reach 0; if {edge} is real data, drop those entries or use "
        f"`torch.{e.op}(x.clamp(min={'-1 + 1e-6' if edge else '1e-8'}))`",
    )


@cause("xlogy special_xlog1py")
def _weighted_logarithm(e: Evidence) -> Fault | None:
    if e.bore == NAN:
        return _outside(
            e,
            e[1].least,
            "a second argument from 0 up",
            "if this is `kl_div`, its target must hold probabilities; pass `log_target=True` for log-probabilities",
        )
    return Fault(
        "log-of-zero",
        f"`{e.op}` takes the log of 0 with a weight that is not 0, which is {e.bore}",
        "an outcome with probability 0 did occur: work from logits, or keep probabilities above 0 "
        "with `p.clamp(min=1e-8)`",
    )


def _outside(e: Evidence, value: float, domain: str, hint: str) -> Fault:
    shown = "its operand" if math.isnan(value) else f"{value:.9g}"
    return Fault("outside-domain", f"`{e.op}` of {shown} is {e.bore}: it takes {domain}", hint)


@cause("sqrt rsqrt")
def _root(e: Evidence) -> Fault | None:
    if e.bore != NAN:
        return _by_zero(e, "`rsqrt` of 0 is inf") if e.op == "rsqrt" else None
    return _outside(
        e,
        e[0].least,
        "values from 0 up",
        "if this is a variance or a squared distance that rounding took below 0, use "
        "`x.clamp(min=1e-12).sqrt()`; otherwise make it positive by construction, with `F.softplus`",
    )


@cause("acos asin atanh erfinv")
def _inverse_on_unit_interval(e: Evidence) -> Fault:
    domain = (
        "values from -1 to 1" if e.op in ("acos", "asin") else "values strictly between -1 and 1"
    )
    return _outside(
        e,
        e[0].largest,
        domain,
        f"if rounding took it there, use `torch.{e.op}(x.clamp(-1 + 1e-6, 1 - 1e-6))`, which keeps "
        "the gradient finite too; otherwise normalise the argument first",
    )


@cause("acosh")
def _acosh(e: Evidence) -> Fault:
    return _outside(
        e, e[0].least, "values from 1 up", "if rounding took it there, use `x.clamp(min=1 + 1e-6)`"
    )


@cause("logit special_ndtri")
def _inverse_of_probability(e: Evidence) -> Fault:
    value = e[0].least if e[0].least <= 0 else e[0].largest
    return _outside(
        e,
        value,
        "values strictly between 0 and 1",
        "use `p.clamp(1e-6, 1 - 1e-6)`, or keep the logits",
    )


@cause("lgamma digamma polygamma")
def _gamma(e: Evidence) -> Fault | None:
    x = e["self"].least
    return (
        _outside(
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
    if e.bore == NAN and not e.met_inf:
        power = "" if exponent.value is None else f" {number(exponent.value)}"
        return Fault(
            "outside-domain",
            f"the negative base {number(base.least)} to the fractional power{power} is nan",
            "if the base should never be negative, use `x.clamp(min=1e-8) ** p`; to keep its sign, "
            "use `x.sign() * x.abs() ** p`",
        )
    if base.may_be_zero and exponent.least < 0:
        return _by_zero(e, f"0 to the power {number(exponent.least)} is inf")
    return None


def _by_zero(e: Evidence, message: str) -> Fault:
    if e.phase == "optimizer":
        hint = "a gradient of 0 needs an `eps` in the divisor: one above 0 that the dtype can hold"
    else:
        hint = (
            "find out why the divisor is 0 (an empty mask, a constant feature, a zero vector); if "
            "that can rightly happen, leave those entries out or divide by `d.clamp(min=1e-8)`"
        )
    return Fault("division-by-zero", message, hint)


@cause("div floor_divide remainder fmod reciprocal addcdiv")
def _division(e: Evidence) -> Fault | None:
    top, bottom = {"reciprocal": (None, e[0]), "addcdiv": (e["tensor1"], e["tensor2"])}.get(
        e.op, (e[0], e[1])
    )
    if not bottom.may_be_zero or (e.met_inf and bottom.value != 0):
        return None
    dividend = 1 if top is None else 0 if e.bore == NAN and e.op == "div" else top.value
    return _by_zero(
        e, f"{'a value' if dividend is None else number(dividend)} divided by 0 is {e.bore}"
    )


@cause("_softmax _log_softmax _masked_softmax _safe_softmax")
def _softmax(e: Evidence) -> Fault | None:
    if e.bore == NAN and (e[0].holds == {NEG_INF} or e.op == "_masked_softmax"):
        return _fully_masked("a softmax row is all -inf, so its weights are 0/0")
    return None


@cause(
    "_native_multi_head_attention _transformer_encoder_layer_fwd "
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"
)
def _attention(e: Evidence) -> Fault | None:
    masked = any(
        "mask" in each.name or "bias" in each.name
        for each in e.operands
        if each.dtype == "bool" or each.holds
    )
    if masked and not _overflow(e, margin=0.5):
        return _fully_masked("an attention row is masked at every position, so its weights are 0/0")
    return None


def _fully_masked(message: str) -> Fault:
    return Fault(
        "fully-masked-row",
        message,
        "leave each row one position to attend to: drop sequences that are all padding, let a "
        "padded position see itself (`mask.diagonal(dim1=-2, dim2=-1)`), and check that the mask "
        "is not inverted",
    )


@cause(
    "mean median mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits binary_cross_entropy soft_margin_loss"
)
def _mean(e: Evidence) -> Fault | None:
    if 0 not in (e[0].shape or ()):
        return None
    return Fault(
        "nothing-to-average",
        f"`{e.op}` of an empty tensor, shape {list(e[0].shape or ())}, is 0/0",
        "if a mask selected nothing in this batch, skip the term, or write "
        "`x.sum() / max(x.numel(), 1)`",
    )


@cause("std var std_mean var_mean")
def _spread(e: Evidence) -> Fault | None:
    samples = math.prod(e[0].shape or ()) // max(1, math.prod(e.result.shape or ()))
    correction = e.options.get("correction")
    if samples > (1 if correction is None else correction):
        return None
    return Fault(
        "nothing-to-average",
        f"`{e.op}` of {samples} value{'s' * (samples != 1)} is nan: it divides by n - 1",
        "if a last, short batch holds one sample, drop it (`drop_last=True`) or pass `correction=0`",
    )


@cause("nll_loss_forward nll_loss2d_forward")
def _class_loss(e: Evidence) -> Fault | None:
    if e.bore != NAN:
        return None
    ignored, target = e.options.get("ignore_index"), e["target"]
    if 0 in (target.shape or ()):
        why = "the batch is empty"
    elif target.low == target.high == ignored or e["weight"].shape is None:
        why = f"every label is the ignored value {ignored}"
    else:
        why = "every label is ignored or has the class weight 0"
    return Fault(
        "nothing-to-average",
        f"{why}, so the mean loss is 0/0",
        "if truncation or masking left no real label, filter out such samples; otherwise use "
        '`reduction="sum"` and divide by `max(count_of_real_labels, 1)`',
    )


@cause("_ctc_loss _cudnn_ctc_loss")
def _ctc(e: Evidence) -> Fault:
    steps, letters = e.options.get("input_lengths"), e.options.get("target_lengths")
    sample = e.position[0] if e.position else None
    sizes = ""
    if sample is not None and steps and letters:
        sizes = f": sample {sample} has {steps[sample]} time steps for {letters[sample]} labels"
    return Fault(
        "impossible-target",
        f"no alignment fits the CTC target, so the loss is inf{sizes}",
        "each sample needs a time step for every label, and one more between repeated labels: "
        "downsample less, or filter out such samples (`zero_infinity=True` skips them)",
    )


@cause(
    "linalg_cholesky_ex linalg_inv_ex _linalg_solve_ex linalg_solve_triangular triangular_solve cholesky_solve _linalg_slogdet linalg_lu_solve"
)
def _linear_algebra(e: Evidence) -> Fault | None:
    return (
        None
        if e.met_inf
        else Fault(
            "outside-domain",
            f"`{e.op.strip('_').removesuffix('_ex')}` gave {e.bore}: the matrix is singular",
            "if it is a covariance, add to its diagonal: `m + 1e-6 * torch.eye(len(m))`",
        )
    )


NEGATIVE_DETERMINANT = Fault(
    "outside-domain",
    "`logdet` of a matrix with a negative determinant is nan",
    "if you need the log of the absolute determinant, use `torch.linalg.slogdet(m).logabsdet`",
)


@cause(
    "native_layer_norm native_batch_norm native_group_norm _native_batch_norm_legit _weight_norm_interface"
)
def _normalisation(e: Evidence) -> Fault | None:
    if e["running_var"].least < 0:
        return _outside(
            e,
            e["running_var"].least,
            "a running variance from 0 up",
            "find the code that averages, loads or perturbs the buffers, and keep `running_var` positive",
        )
    if e.met_inf or _overflow(e, margin=0.5):
        return None
    return Fault(
        "division-by-zero",
        f"`{e.op}` divides by a spread of 0",
        "use an `eps` above 0, and do not start a normalised weight at zero",
    )


def _infinite_arithmetic(e: Evidence) -> Fault | None:
    if e.bore != NAN or not e.met_inf:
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


def _overflow(e: Evidence, margin: float = 0.25) -> Fault | None:
    """A NaN counts only if an operand is beyond the dtype's limit to the power `margin`."""
    limit = torch.finfo(getattr(torch, e.result.dtype)).max
    biggest = max(
        (each.largest for each in e.operands if math.isfinite(each.largest)), key=abs, default=0
    )
    if e.bore == NAN and abs(biggest) < limit**margin:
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
