"""What a forward pass depends on beside its inputs and weights, kept so that it can run again."""

from __future__ import annotations

import random
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchsan._compat import dispatch, hooks

LARGEST_BUFFER = 1 << 16
"""Larger buffers are masks and tables that never change, and would be costly to copy each step."""


class RandomState(NamedTuple):
    generators: list[tuple[Any, Tensor]]
    python: Any = None
    numpy: Any = None

    @classmethod
    def of_torch(cls) -> RandomState:
        states = [(torch.default_generator, torch.default_generator.get_state())]
        for generator in hooks.device_generators():
            states.append((generator, generator.get_state()))
        return cls(states)

    @classmethod
    def of_everything(cls) -> RandomState:
        numpy = sys.modules.get("numpy.random")
        return cls(cls.of_torch().generators, random.getstate(), numpy and numpy.get_state())

    def restore(self) -> None:
        for generator, state in self.generators:
            generator.set_state(state)
        if self.python is not None:
            random.setstate(self.python)
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(self.numpy)


def buffer_slots(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where the module's small buffers are kept. Walking a large model each step would be slow."""
    return [
        (table, name)
        for part in module.modules()
        for table in [hooks.buffer_table(part)]
        for name, buffer in table.items()
        if buffer is not None and (nn.parameter.is_lazy(buffer) or buffer.numel() <= LARGEST_BUFFER)
    ]


class Buffers:
    """A copy of a module's buffers, such as the running statistics that a NaN would corrupt."""

    def __init__(self, slots: list[tuple[dict[str, Any], str]]) -> None:
        found = ((table, name, table.get(name)) for table, name in slots)
        self._held: list[tuple[dict[str, Any], str, Any]] = [e for e in found if _can_copy(e[2])]
        self._copies = dispatch.clone_all([buffer for *_, buffer in self._held])

    def restore(self) -> None:
        for (table, name, buffer), copy in zip(self._held, self._copies, strict=True):
            if buffer.shape == copy.shape:
                # Through `.data`, so that a graph that saved the buffer can still run backward.
                buffer.data.copy_(copy)
                table[name] = buffer


def _can_copy(buffer: Any) -> bool:
    return type(buffer) is Tensor and buffer.layout is torch.strided and not buffer.is_inference()
