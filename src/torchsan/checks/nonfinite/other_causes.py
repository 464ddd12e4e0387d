"""Non-finite values that no op computed, and runs that grew until one did."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torchsan.core.fault import Fault
from torchsan.findings import Remark
from torchsan.findings.words import number

_CLEAN = (
    "find the samples with `~x.isfinite()`, and drop them or fill them in (`x.nan_to_num()`) where "
    "the data is loaded; a mask or a weight of 0 does not remove a nan, as 0 * nan is nan"
)
_CHECKPOINT = (
    "if the parameter came from a checkpoint, go back to an earlier one; otherwise check its "
    "initialisation"
)
_BUFFER = (
    "A buffer, such as a running mean, changes in the forward pass, so skipping the update does "
    "not protect it: test the batch before the model gets it"
)
OPTIMIZER_STATE = (
    "look at the optimizer's own state and settings: if the program edits, averages or loads "
    "`optimizer.state`, a second moment may have turned negative"
)
GROWTH = 1e3
SHOWN_STEPS = 6


def came_in(held: str, op: str) -> Fault:
    source = "a file or another process" if op == "set" else "Python or NumPy"
    return Fault("nonfinite-input", f"this tensor came from {source} with {held} in it", _CLEAN)


def in_batch(held: str) -> Fault:
    hint = f"{_CLEAN}; `--level full` shows the line of the dataset that made it"
    return Fault("nonfinite-input", f"this batch came from the DataLoader with {held} in it", hint)


def was_there(held: str, op: str) -> Fault:
    return Fault(
        "nonfinite-input",
        f"an operand of `{op}` already held {held}, from code that torchsan did not see",
        "it was written before the check began, through NumPy, or by a compiled kernel; " + _CLEAN,
    )


def may_have_been_there(held: str, op: str) -> Fault:
    return Fault(
        "nonfinite-input",
        f"{held} first shows in the result of `{op}`, and its source is unknown",
        "an operand may have held it already, if an extension wrote that: "
        "test the output of such a kernel with `torch.isfinite`",
    )


def in_parameter(held: str, op: str) -> Fault:
    return Fault(
        "nonfinite-input",
        f"a parameter that `{op}` uses already held {held}",
        _CHECKPOINT,
    )


def in_model(fault: Fault, holder: str, *, came_in: bool) -> Fault:
    """The fault, with what follows from the kind of the model's tensor that holds its value."""
    if holder == "parameter" and came_in:
        return dataclasses.replace(
            fault, hint=f"{_CHECKPOINT}. If data was copied into it, {_CLEAN}"
        )
    if holder == "buffer" and isinstance(fault.hint, str):
        return dataclasses.replace(fault, hint=f"{fault.hint}. {_BUFFER}")
    return fault


def in_step(held: str) -> Fault:
    return Fault(
        "nonfinite-result",
        f"this step wrote {held} into a parameter, although the gradients were finite",
        OPTIMIZER_STATE,
    )


def in_settings(held: str) -> Fault:
    return Fault(
        "nonfinite-input",
        f"one of the optimizer's settings is {held}",
        "if a scheduler sets the learning rate, print `scheduler.get_last_lr()` at this step: a "
        "root or a power of a negative number gives nan once the schedule has run out",
    )


def never_written(held: str | None, op: str) -> Fault:
    return Fault(
        "uninitialized-memory",
        f"this tensor was read by `{op}` before it was written"
        + (f", and its memory held {held}" if held else ""),
        "`torch.empty`, `torch.Tensor(n, m)` and `to_empty` leave what was in memory: use "
        "`torch.zeros`, or fill it with a function of `nn.init`. After `to_empty`, also set each "
        "parameter and buffer that the checkpoint lacks. If an extension "
        "fills it, the value may come from there",
    )


def written_as_constant(held: str) -> Fault:
    return Fault(
        "nonfinite-input",
        f"{held} is written here as a constant, and is later used as a number",
        "select the real entries before computing with them, as in `x[x.isfinite()]`; a weight of "
        "0 does not remove a nan, as 0 * nan is nan",
    )


def mask_reaches_loss(held: str) -> Fault:
    return Fault(
        "impossible-target",
        f"a deliberate {held} goes into the loss here and makes it infinite",
        "if it is padding, leave it out of this sum or mean; if it masks logits, then a label "
        "names a masked class, or `label_smoothing` gives every class some weight: make the mask "
        "and the labels agree, or mask with a finite `-1e4`",
    )


def diverged(history: Sequence[Mapping[str, Any]], overflow: Fault) -> Fault | None:
    """The fault, if the loss or the gradient norm had been growing for several steps."""
    for key, name in (("loss", "the loss"), ("grad_norm", "the gradient norm")):
        sizes = [
            abs(row[key]) for row in history if row[key] is not None and math.isfinite(row[key])
        ]
        if len(sizes) < 2:
            continue
        start = max(sizes[0], min(sizes)) if min(sizes) * GROWTH < sizes[0] else min(sizes)
        if sizes[-1] > GROWTH * max(start, 1e-3) and (len(sizes) < 3 or sizes[-2] > 10 * start):
            return Fault(
                "divergence",
                f"training diverged: {name} grew from {number(start)} to {number(sizes[-1])}, "
                f"and then {overflow.message}",
                "lower the learning rate, by a factor of 10 to start with; scale inputs and "
                "targets to about 1, and clip with `nn.utils.clip_grad_norm_(params, 1.0)`",
                details=overflow.details,
                remarks=(_growth(history),),
            )
    return None


def _growth(history: Sequence[Mapping[str, Any]]) -> Remark:
    def shown(name: str, value: float | None) -> str:
        return "" if value is None else f" {name} {value:<10.3g}"

    last = len(history) - 1
    picked = sorted({round(n * last / (SHOWN_STEPS - 1)) for n in range(SHOWN_STEPS)})
    rows = [
        f"step {row['step']:<6}{shown('loss', row['loss'])}{shown('gradient norm', row['grad_norm'])}"
        for row in (history[n] for n in picked)
    ]
    return Remark("growth", "\n".join(map(str.rstrip, rows)))
