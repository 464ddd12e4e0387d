"""The inputs of a compiled graph, kept until it is known whether it has to run again."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

MOST_BYTES = 1 << 26
"""In all, for calls whose checks wait on an accelerator. Past that, only the program keeps them."""


class _Loose(NamedTuple):
    tensor: weakref.ref[Tensor]
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Kept:
    _all_bytes = 0

    def __init__(self, values: Sequence[Any], *, sparing: bool) -> None:
        self._bytes = 0
        self._values = [self._spared(each) for each in values] if sparing else values

    def __del__(self) -> None:
        type(self)._all_bytes -= self._bytes

    def _spared(self, value: Any) -> Any:
        if type(value) is nn.Parameter or not isinstance(value, Tensor):
            return value
        size = value.numel() * value.element_size()
        if Kept._all_bytes + size > MOST_BYTES:
            return _Loose(weakref.ref(value), value.shape, value.dtype, value.device)
        self._bytes += size
        Kept._all_bytes += size
        # Its history would keep the activations of earlier ops alive.
        return value if value.grad_fn is None else value.detach().requires_grad_()

    def whole(self) -> list[Any] | None:
        """None if a tensor is gone."""
        values = [each.tensor() if isinstance(each, _Loose) else each for each in self._values]
        gone = (a is None and b is not None for a, b in zip(values, self._values, strict=True))
        return None if any(gone) else values

    def or_zeros(self) -> list[Any]:
        """Zeros stand in for a tensor that is gone. Indices seldom depend on a large one."""
        return [_or_zeros(each) if isinstance(each, _Loose) else each for each in self._values]


def _or_zeros(loose: _Loose) -> Tensor:
    tensor = loose.tensor()
    zero = torch.zeros((), dtype=loose.dtype, device=loose.device)
    return zero.expand(loose.shape) if tensor is None else tensor
