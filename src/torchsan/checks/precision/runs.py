"""One call of an op, which can be run again in a wider dtype."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from torchsan._compat import dispatch
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import tensors_in
from torchsan.checks.precision.wide_copies import Carried
from torchsan.core.origins import Origins

Cause = TypeVar("Cause")
Kinds = type | tuple[type, ...]

SELECTORS = frozenset(("index", "indices", "mask", "condition"))
"""Arguments that pick elements, and must keep their dtype."""


class Run:
    def __init__(self, info: OpInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.info = info
        self.name = info.name
        self.bound = info.bind(args, kwargs)
        self._positional = len(args)
        self.operands = list(tensors_in([*args, *kwargs.values()] if kwargs else args))
        self.dtypes = {operand.dtype for operand in self.operands}
        """Of the operands, and the one that is asked for."""
        if (asked := self.bound.get("dtype")) is not None:
            self.dtypes.add(asked)
        self.carried: dict[int, Carried] = {}
        """By the id of an operand."""
        self.outputs: list[Tensor] = []
        """The new tensors, then those written in place."""
        self._before: dict[int, Tensor] = {}

    @functools.cached_property
    def written(self) -> list[Tensor]:
        return self._written(self.bound)

    @property
    def is_repeatable(self) -> bool:
        """Whether a second run draws no random numbers, and has no other effect."""
        draws = self.info.is_random
        if "attention" in self.name:
            draws = bool(self.bound.get("dropout_p"))
        return self.info.is_builtin and not draws

    def keep_operands(self) -> None:
        """Copy what the op overwrites. `out=x.data` does that to `x` too."""
        memory = {tensor.untyped_storage() for tensor in self.written}
        overwritten = (each for each in self.operands if each.untyped_storage() in memory)
        self._before = {id(tensor): tensor.clone() for tensor in overwritten}

    def before(self, operand: Tensor) -> Tensor:
        return self._before.get(id(operand), operand)

    def finished(self, result: Any) -> None:
        self.outputs = self._outputs(self.bound, result)

    def carries(self, kinds: Kinds) -> bool:
        carried = self.carried.values()
        return bool(carried) and any(isinstance(each.cause, kinds) for each in carried)

    def causes(self, kind: type[Cause]) -> list[Cause]:
        return [each.cause for each in self.carried.values() if isinstance(each.cause, kind)]

    def numbers(self, names: Collection[str]) -> list[float]:
        """The named arguments that are constants: numbers, or tensors of one wide float."""
        found = []
        for name, value in self.bound.items():
            if name in names:
                if isinstance(value, Tensor) and _is_constant(value):
                    value = self.before(value).item()
                if isinstance(value, int | float):
                    found.append(value)
        return found

    def again(
        self, narrow: Collection[torch.dtype], wide: torch.dtype, carrying: Kinds = ()
    ) -> list[Tensor] | None:
        """The outputs with `wide` for each `narrow` dtype, or None if the op refuses that.

        Operands that carry a cause of the class `carrying` take their true values.
        """
        bound = {
            name: self._widened(value, name, narrow, wide, carrying)
            for name, value in self.bound.items()
        }
        items = list(bound.items())
        args = [value for _, value in items[: self._positional]]
        try:
            result = dispatch.raw_call(self.info.op)(*args, **dict(items[self._positional :]))
        except RuntimeError:
            return None
        return self._outputs(bound, result)

    def _widened(
        self,
        value: Any,
        name: str,
        narrow: Collection[torch.dtype],
        wide: torch.dtype,
        carrying: Kinds,
    ) -> Any:
        if isinstance(value, list | tuple):
            return [self._widened(item, name, narrow, wide, carrying) for item in value]
        if isinstance(value, torch.dtype):
            return wide if value in narrow else value
        if not isinstance(value, Tensor) or name in SELECTORS:
            return value
        dtype = wide if value.dtype in narrow else value.dtype
        copy = self.before(value).to(dtype, copy=name in self.info.written)
        carried = self.carried.get(id(value))
        if carried is None or not isinstance(carried.cause, carrying):
            return copy
        return copy.where(carried.values.isnan(), carried.values.to(dtype))

    def _written(self, bound: dict[str, Any]) -> list[Tensor]:
        return [tensor for name in self.info.written for tensor in tensors_in(bound.get(name))]

    def _outputs(self, bound: dict[str, Any], result: Any) -> list[Tensor]:
        written = self._written(bound)
        fresh = [new for new in tensors_in(result) if not any(new is old for old in written)]
        return fresh[: self.info.real_results] + written


class Observer(Protocol):
    def wants(self, run: Run) -> bool:
        """Asked before the op runs. It reads no values."""

    def look(self, run: Run) -> None:
        """Called after the op has run, with its operands as they were."""


def _is_constant(tensor: Tensor) -> bool:
    return tensor.numel() == 1 and tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64)


def cast_source(run: Run) -> Tensor:
    return run.bound["src" if run.name == "copy" else "self"]


def cast_dtypes(run: Run) -> tuple[torch.dtype, torch.dtype]:
    """What a cast or a copy converts from, and to."""
    source, own = cast_source(run), run.bound["self"]
    if run.info.is_foreach:
        return source[0].dtype, source[0].dtype
    return source.dtype, run.bound.get("dtype") or own.dtype


def made_by(origins: Origins, tensor: Tensor, op: str) -> bool:
    return all(f".{op}." in maker.op for maker in origins.makers(tensor))


def first(where: Tensor, *tensors: Tensor) -> list[Any]:
    """The element of each tensor at the first place that `where` marks."""
    index = int(where.flatten().to(torch.uint8).argmax())
    return [tensor.flatten()[index].item() for tensor in tensors]


def ends(tensor: Tensor) -> tuple[float, float]:
    if not tensor.numel():
        return 0, 0
    has_kernel = tensor.dtype not in (torch.uint16, torch.uint32)
    low, high = (tensor if has_kernel else tensor.long()).aminmax()
    return low.item(), high.item()


def largest(tensor: Tensor) -> float:
    """The largest finite magnitude."""
    return ends(tensor.abs().nan_to_num(0, 0, 0))[1]


def share_of(where: Tensor, verb: str) -> str:
    """Words for beside the caret."""
    return f"{int(where.sum()):,} of {where.numel():,} values {verb}" if where.numel() > 1 else ""
