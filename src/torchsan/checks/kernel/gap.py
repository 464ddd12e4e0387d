"""Which kernel is missing, and which ones exist."""

import contextlib
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsan.checks.kernel.refusals import Kind, Refusal
from torchsan.checks.kernel.task import Task
from torchsan.findings.words import dtype_name

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_TRIED = (torch.bool, *_INTEGERS, *_FLOATS, torch.complex64, torch.complex128)
_AT_FULL_SIZE = (torch.int32, torch.int64, *_FLOATS)
_USUAL = {torch.float32: 2, torch.float64: 2, torch.int64: 1}
"""Where a message names no dtype, the least usual one is at fault."""
_SMALL = 8
_SPELLING = (
    (r"^\w+::|\.(?:[A-Z]\w*|default|dim|out)$|^torch\.|^_(?:foreach_)?", ""),
    (r"_(?:cpu|cuda|stub|impl|kernel|vml)(?:_\w*)?$", ""),
    (r"_(?:ex|forward|with_indices)$|^native_", ""),
    (r"^(linalg|fft|special)_", r"\1."),
)
"""From the name of an op or a kernel towards that of the function that users call."""
_BACKEND_LAYOUTS = {
    "sparsecsr": "sparse_csr",
    "csr": "sparse_csr",
    "sparse": "sparse_coo",
    "quantized": "quantized",
    "nested": "nested",
    "mkldnn": "mkldnn",
}


@dataclass(frozen=True)
class Gap:
    kind: Kind
    function: str | None
    dtype: torch.dtype | None
    device: str
    layout: str | None = None
    """None for a dense tensor."""
    other: torch.dtype | None = None
    """The second dtype of a mixture."""


def locate(refusal: Refusal, name: str | None, tensors: Sequence[Tensor]) -> Gap:
    """Complete what the message says from the tensors that the op got, or may have got."""
    suspects = [each for each in tensors if refusal.dtype in (None, each.dtype)]
    if refusal.kind == "indices":
        suspects = [each for each in suspects if not each.is_floating_point()] or suspects[1:]
    if refusal.kind == "backend":
        suspect = min(suspects, key=lambda t: (not layout_of(t), t.is_cpu), default=None)
    else:
        suspect = min(suspects, key=lambda t: _USUAL.get(t.dtype, 0), default=None)
    backend = (refusal.backend or "").lower()
    layout = next((v for k, v in _BACKEND_LAYOUTS.items() if backend.startswith(k)), None)
    if suspect is not None:
        layout = layout_of(suspect) or layout
    named = re.search(r"cuda|mps|xpu|meta", f"{backend} {refusal.op}")
    device = named[0] if named else "cpu" if suspect is None else suspect.device.type
    name = name or refusal.op
    for pattern, replacement in _SPELLING:
        name = name and re.sub(pattern, replacement, name)
    dtype = refusal.dtype or (None if suspect is None else suspect.dtype)
    return Gap(refusal.kind, name, dtype, device, layout, refusal.other)


def layout_of(tensor: Tensor) -> str | None:
    if tensor.is_nested or tensor.is_quantized:
        return "nested" if tensor.is_nested else "quantized"
    return None if tensor.layout == torch.strided else dtype_name(tensor.layout).lstrip("_")


def working_dtypes(task: Task, gap: Gap) -> list[torch.dtype]:
    """The dtypes in which the call does run. The program's tensors and RNG are left alone."""
    if gap.kind != "dtype" or gap.dtype is None or task.op.namespace != "aten":
        return []
    # On an accelerator, an index into a tensor that was cut down would kill the context.
    can_shrink = not gap.layout and not any(map(task.picks, task.arguments))
    is_factory = not task.tensors()

    def small(parameter: str, leaf: Any) -> Any:
        if is_factory and type(leaf) is int:
            return min(leaf, _SMALL)
        if not isinstance(leaf, Tensor):
            return None if parameter == "generator" else leaf
        shape = [0] if parameter in task.outs else [min(size, _SMALL) for size in leaf.shape]
        return torch.ones(shape, device=leaf.device).to(leaf.dtype)

    def whole(parameter: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return None if parameter == "generator" else leaf
        return leaf.clone() if parameter in task.written else leaf

    def runs(copy: Callable[[str, Any], Any], old: torch.dtype, new: torch.dtype) -> bool:
        with contextlib.suppress(Exception):
            task.mapped(copy).recast(old, new).run()
            return True
        return False

    devices = {each.device for each in task.tensors() if each.is_cuda}
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices):
        found = [each for each in _TRIED if can_shrink and runs(small, gap.dtype, each)]
        return found or [each for each in _AT_FULL_SIZE if runs(whole, gap.dtype, each)]
