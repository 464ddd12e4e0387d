"""Softmaxes, means and losses that had nothing to work on."""

import dataclasses
import math

from torchsan.checks.nonfinite.evidence import NAN, NEG_INF, Evidence
from torchsan.checks.nonfinite.infinities import overflow
from torchsan.checks.nonfinite.table import cause
from torchsan.core.fault import Fault
from torchsan.findings.words import counted


@cause("_softmax _log_softmax _masked_softmax _safe_softmax")
def _softmax(e: Evidence) -> Fault | None:
    if e.produced == NAN and (e[0].holds == {NEG_INF} or e.op == "_masked_softmax"):
        fault = _fully_masked("a softmax row is all -inf, so its weights are 0/0")
        choices = "if it picks tokens or actions, the filters together have banned them all"
        return dataclasses.replace(fault, hint=f"if this is attention, {fault.hint}; {choices}")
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
    if masked and not overflow(e, margin=0.5):
        return _fully_masked("an attention row is masked at every position, so its weights are 0/0")
    return None


def _fully_masked(message: str) -> Fault:
    return Fault(
        "fully-masked-row",
        message,
        "leave each row one position to attend to: drop sequences that are all padding, let a "
        "padded position see itself (unmask the diagonal), and check that the mask "
        "is not inverted",
    )


@cause(
    "mean median mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits "
    "binary_cross_entropy soft_margin_loss"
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
        f"`{e.op}` of {counted(samples, 'value')} is nan: it divides by n - 1",
        "if a last, short batch holds one sample, drop it (`drop_last=True`) or pass `correction=0`",
    )


@cause("nll_loss_forward nll_loss2d_forward")
def _class_loss(e: Evidence) -> Fault | None:
    if e.produced != NAN or (e.met_inf and e["weight"].shape is not None):
        return None
    ignored, target = e.options.get("ignore_index"), e["target"]
    if 0 in (target.shape or ()):
        why = "there is no label to score"
    elif target.low == target.high == ignored or (target.low is None and e["weight"].shape is None):
        why = f"every label is the ignored value {ignored}"
    elif e["weight"].shape is not None:
        why = "every label is ignored or has the class weight 0"
    else:
        return None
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
