"""Operands that differ in dtype or in device: which one is out of line, and since where."""

import operator
import re
from collections import Counter

import torch
from torch import Tensor
from torch.nn import Module

from torchsan._compat.modules import modules_of, parameters_of
from torchsan.checks.shape import tracing, words
from torchsan.checks.shape.failure import Failure
from torchsan.checks.shape.history import History, Step
from torchsan.core.fault import Fault
from torchsan.core.ranges import INTEGERS
from torchsan.findings.words import cast_call, dtype_name

_DEVICE = re.compile(r"(?i)\bdevices?\b|Input type \(.*\) and weight type|, got cuda|is on cpu")
_DTYPE = re.compile(r"dtype|(?:scalar|data|result|[Ii]nput|floating point) ?type")
_NO_KERNEL = re.compile(r"not implemented|without overflow")
_IDS = re.compile(r"ind(ex|ices)|offsets|lengths|batch_sizes")
_MASKS = ("mask", "condition", "attn_mask")
dtype_of = operator.attrgetter("dtype")
device_of = operator.attrgetter("device")


def dtype_fault(failure: Failure, models: list[Module]) -> tuple[Fault, Step] | None:
    if not _DTYPE.search(failure.text) or _NO_KERNEL.search(failure.text):
        return None
    if (found := _odd_dtype(failure, models)) is None:
        return None
    odd, wanted = found
    other = next((step for step in failure.steps if step.dtype == wanted), None)
    names = dtype_name(odd.dtype), dtype_name(wanted)
    made = tracing.first_with(odd, dtype_of)
    remarks = words.made_at("origin", f"{names[0]} came from {_maker(made)}", made)
    if other is not None:
        theirs = tracing.first_with(other, dtype_of)
        remarks += words.made_at("other side", f"{names[1]} came from {_maker(theirs)}", theirs)
    fault = Fault(
        "dtype-mismatch",
        _message(failure, odd, other, *names),
        _dtype_hint(made, wanted, tracing.is_of_weight(odd)),
        details={"dtype": names[0], "other_dtype": names[1], "shape": list(odd.shape)},
        remarks=remarks,
    )
    return fault, made


def _odd_dtype(failure: Failure, models: list[Module]) -> tuple[Step, torch.dtype] | None:
    # Where torch's names for the operands are not known, its text tells what the integers are.
    integers = [step for name, step in failure.operands if not name and step.dtype in INTEGERS]
    masks = [step for name, step in failure.operands if name in _MASKS]
    masks = masks or integers * ("mask" in failure.text)
    if masks and "bool" in failure.text and masks[0].dtype != torch.bool:
        return masks[0], torch.bool
    steps = [step for name, step in failure.operands if not _IDS.search(name)]
    steps = [step for step in steps if not (step in integers and _IDS.search(failure.text))]
    steps = [step for step in steps if step not in masks] or steps
    floats = [step for step in steps if step.dtype.is_floating_point or step.dtype.is_complex]
    if len(set(map(dtype_of, floats))) > 1:
        steps = floats
    if not steps or not (len(set(map(dtype_of, steps))) > 1 or "result type" in failure.text):
        return None
    # The dtype of most of the model's weights is the one that the program means.
    usual = Counter(weight.dtype for model in models for weight in parameters_of(model))
    default = torch.get_default_dtype()
    wanted = max(
        map(dtype_of, floats or steps),
        key=lambda dtype: (usual[dtype], dtype == default, dtype == torch.int64),
    )
    if not floats and "result type Float" in failure.text:
        wanted = default
    return next(((step, wanted) for step in steps if step.dtype != wanted), None)


def _maker(step: Step) -> str:
    if step.is_autocast:
        return "autocast"
    return "the weights built" if step.is_weight and not step.operands else words.maker(step)


def _message(failure: Failure, odd: Step, other: Step | None, has: str, wanted: str) -> str:
    def tensor(step: Step) -> str:
        name = next(name for name, each in failure.operands if each is step)
        role = "weight" if tracing.is_of_weight(step) else "tensor"
        role = name if name in ("target", *_MASKS) else role
        return f"a {role} {words.shape(_whole(step).shape)}"

    if other is None:
        return f"{failure.subject} needs {wanted}, and gets {tensor(odd)} in {has}"
    on = "on" if odd.device != other.device else "in"
    if failure.layer is not None and tracing.is_of_weight(odd) != tracing.is_of_weight(other):
        if tracing.is_of_weight(odd):
            odd, has, wanted = other, wanted, has
        return f"{failure.subject} has weights {on} {wanted}, and gets {tensor(odd)} {on} {has}"
    return f"{failure.subject} gets {tensor(odd)} {on} {has}, and {tensor(other)} {on} {wanted}"


def _whole(step: Step) -> Step:
    """A weight as it is stored, not as `linear` has transposed it."""
    return step.operands[0] if step.is_view and step.site is None else step


def _dtype_hint(made: Step, wanted: torch.dtype, is_weight: bool) -> str:
    cast = f".{cast_call(wanted)}"
    if wanted == torch.bool:
        return f"make the mask with a comparison, or convert it: `{cast}`"
    if made.is_autocast:
        return (
            f"this call is outside autocast, or has no rule in it: convert the tensor with `{cast}`"
        )
    if is_weight and made.op != "lift_fresh":
        return (
            f"keep all weights in {dtype_name(wanted)}, or convert this one for the call: `{cast}`"
        )
    if made.op == "_to_copy":
        return f"leave that cast out, or convert the tensor back before this call: `{cast}`"
    if made.op == "lift_fresh" and made.dtype == torch.float64:
        return (
            f"NumPy and pandas compute in float64: convert the tensor as it is made, with `{cast}`"
        )
    if made.dtype == torch.uint8:
        return f"if these are pixels, convert and scale them: `x{cast} / 255`"
    if made.site is not None and not made.operands and made.op not in ("lift_fresh", "set"):
        return f"make the tensor with `dtype={wanted}`, or convert it: `{cast}`"
    return f"convert the {dtype_name(made.dtype)} tensor: `{cast}`"


def device_fault(failure: Failure, history: History) -> tuple[Fault, Step] | None:
    # A number on the CPU mixes with any device.
    steps = [step for step in failure.steps if step.shape or step.device.type != "cpu"]
    devices = Counter(map(device_of, steps))
    if len(devices) < 2 or not _DEVICE.search(failure.text):
        return None
    wanted = max(devices, key=lambda device: (device.type != "cpu", devices[device]))
    odd = next(step for step in steps if step.device != wanted)
    other = next(step for step in steps if step.device == wanted)
    made, theirs = tracing.first_with(odd, device_of), tracing.first_with(other, device_of)
    verb = "moved to" if made.operands else "made on"
    fault = Fault(
        "device-mismatch",
        _message(failure, odd, other, str(odd.device), str(wanted)),
        _device_hint(failure, history, odd, made),
        details={"device": str(odd.device), "other_device": str(wanted), "shape": list(odd.shape)},
        remarks=(
            *words.made_at("origin", f"one was {verb} {odd.device}", made),
            *words.made_at("other side", f"the other came to {wanted}", theirs),
        ),
    )
    return fault, made


def _device_hint(failure: Failure, history: History, odd: Step, made: Step) -> str:
    modules = failure.site.modules
    if tracing.is_of_weight(odd):
        if len(modules) > 1 and all(modules[0] is not each for each in modules_of(modules[1])):
            return (
                "the layer is not registered in its model, so `.to(device)` passes it by: build it "
                "in `__init__`, and keep a list of layers in an `nn.ModuleList`"
            )
        return "move the model to the same device, after its last layer is added: `.to(device)`"
    way = {odd, *(step for pair in tracing.calls(odd) for step in pair)}
    for module in modules:
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and history.of(value) in way:
                return (
                    f"`{name}` is a plain attribute, which `.to(device)` does not move: write "
                    f'`self.register_buffer("{name}", ...)`'
                )
    if made.operands:
        return "leave the tensor where it was, or move it back with `x = x.to(device)`"
    return (
        "make the tensor with `device=`, or move it with `x = x.to(device)`; a tensor's `.to` "
        "returns a copy, and changes nothing in place"
    )
