"""What a reproducer is made from: copies of the culprit's operands, for another process."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchsan import files
from torchsan._compat import dispatch
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import tensors_in

MOST_BYTES = 128 << 20
"""Of one call's operands. Beyond it, the largest are replaced by zeros."""
_SET_UP = frozenset(["generator", "device", "pin_memory", "memory_format"])


@dataclass(frozen=True)
class Operand:
    values: Tensor
    """On the CPU, with the strides that it had."""
    device: str = "cpu"
    requires_grad: bool = False


@dataclass(frozen=True)
class KeptCall:
    function: str
    """`torch.ops.aten.add_`"""
    positional: dict[str, Any]
    keywords: dict[str, Any]
    """The optional arguments that differ from `defaults`."""
    defaults: dict[str, Any] = field(default_factory=dict)
    gradients: list[Operand | None] | None = None
    """For a fault in this call's backward pass: what came in for each result, if that is known."""
    earlier: tuple[str, KeptCall] | None = None
    """An argument that is to be computed, and the call that does it."""

    @property
    def name(self) -> str:
        return self.function.rpartition(".")[2]

    @property
    def operands(self) -> list[Operand]:
        found = self.earlier[1].operands if self.earlier else []
        mapped([self.positional, self.keywords, self.gradients], Operand, found.append)
        return found


@dataclass(frozen=True)
class KeptGraph:
    library: str
    ends: dict[str, Tensor] = field(default_factory=dict)
    """The `source` and `target` ids, for a fault that lies in them."""
    counts: tuple[int | None, int | None] = (None, None)
    edge_type: tuple[str, str, str] | None = None


@dataclass(frozen=True)
class Case:
    calls: list[KeptCall]
    """The likeliest culprit first."""
    graph: KeptGraph | None = None
    shadow: bool = False

    def save(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with files.atomically(path) as file:
            torch.save(self, file)

    @staticmethod
    def load(path: Path) -> Case:
        with torch.serialization.safe_globals([Case, KeptCall, KeptGraph, Operand]):
            return torch.load(path, weights_only=True)


def keep(info: OpInfo, bound: dict[str, Any], gradients: list[Any] | None = None) -> KeptCall:
    """Copy an ATen call. For a foreach op, `bound` holds the arguments of one of its ops."""
    schema = dispatch.schema(info.op)
    name = schema.name.replace("_foreach_", "").replace("::", ".")
    positional, keywords, defaults = {}, {}, {}
    for argument in schema.arguments:
        if argument.name in info.outs or argument.name in _SET_UP:
            continue
        value = bound.get(argument.name, argument.default_value)
        if argument.name == "scalars" and info.name in ("addcdiv", "addcmul"):
            keywords["value"] = value  # The single op takes it by another name.
        elif not argument.has_default_value() and not argument.kwarg_only:
            positional[argument.name] = value
        elif isinstance(value, Tensor) or value not in (argument.default_value, torch.strided):
            keywords[argument.name] = value
        else:
            defaults[argument.name] = value
    return _copied(KeptCall(f"torch.ops.{name}", positional, keywords, defaults, gradients))


def _copied(call: KeptCall) -> KeptCall:
    """The call with an `Operand` for each tensor."""
    tensors = tensors_in([call.positional, call.keywords, call.gradients])
    room, operands = MOST_BYTES, {}
    for tensor in sorted({id(each): each for each in tensors}.values(), key=size_of):
        room -= size_of(tensor)
        values = _copy(tensor.detach()) if room >= 0 else _zeros_like(tensor)
        operands[id(tensor)] = Operand(values, str(tensor.device), tensor.requires_grad)
    fields = {name: vars(call)[name] for name in ("positional", "keywords", "gradients")}
    return dataclasses.replace(call, **mapped(fields, Tensor, lambda each: operands[id(each)]))


def mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`value` with each `kind` in it changed, through lists, tuples and dicts."""
    if isinstance(value, list | tuple):
        return [mapped(item, kind, change) for item in value]
    if isinstance(value, dict):
        return {key: mapped(item, kind, change) for key, item in value.items()}
    return change(value) if isinstance(value, kind) else value


def size_of(tensor: Tensor) -> int:
    """The bytes that a copy takes."""
    dense = tensor.layout == torch.strided
    return (min(_span(tensor), tensor.numel()) if dense else tensor.numel()) * tensor.element_size()


def _span(tensor: Tensor) -> int:
    ends = ((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return 1 + sum(ends) if tensor.numel() else 0


def _copy(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        return tensor.to("cpu", copy=True)
    span = _span(tensor)
    # FSDP frees the storage under a parameter that it has done with.
    if (tensor.storage_offset() + span) * tensor.element_size() > tensor.untyped_storage().nbytes():
        return _zeros_like(tensor)
    if span > 4 * tensor.numel():  # A thin slice of something large.
        return tensor.to("cpu", copy=True)
    stretch = tensor.as_strided((span,), (1,)).to("cpu", copy=True)
    return stretch.as_strided(tensor.shape, tensor.stride())


def _zeros_like(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
