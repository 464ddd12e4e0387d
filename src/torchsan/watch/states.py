"""What a forward pass depends on beside its inputs and weights, kept so that it can run again."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from torchsan._compat import dispatch, hooks
from torchsan._compat.modules import modules_of, parameters_of

LARGEST_BUFFER = 1 << 16
"""Larger buffers are masks and tables that never change, and would be costly to copy each step."""
UNKNOWN_SIZE = 1_000_000

_accelerator = torch.accelerator.current_accelerator()
DEVICES = ("cpu",) if _accelerator is None else ("cpu", _accelerator.type)


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    enabled = filter(torch.is_autocast_enabled, DEVICES)
    return tuple([(device, torch.get_autocast_dtype(device)) for device in enabled])


class Models:
    """The outermost modules, and their buffers as they were after the last good update."""

    def __init__(self) -> None:
        self.known: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """Each with the slots of its small buffers: walking a large model each step would be slow."""
        self._sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._saved: dict[int, tuple[list[tuple[dict[str, Any], str, Any]], list[Tensor]]] = {}

    def weights_of(self, function: object) -> int:
        """How many numbers a module has as parameters. A compiled function counts as a large one."""
        if not isinstance(function, nn.Module) or type(function).__hash__ is None:
            return UNKNOWN_SIZE
        if (count := self._sizes.get(function)) is None:
            weights = (each for each in parameters_of(function) if not nn.parameter.is_lazy(each))
            count = self._sizes[function] = sum(each.numel() for each in weights)
        return count

    def keep_buffers(self, module: nn.Module) -> None:
        if type(module).__hash__ is None:
            return
        slots = self.known.get(module)
        if slots is None:
            slots = self.known[module] = _buffer_slots(module)
        if slots and module.training and id(module) not in self._saved:
            held: list[Any] = [(table, name, table.get(name)) for table, name in slots]
            held = [each for each in held if _can_copy(each[2])]
            with dispatch.without_modes(), dispatch.without_torch_function(), torch.no_grad():
                self._saved[id(module)] = held, dispatch.clone_all([each[2] for each in held])

    def restore_buffers(self) -> None:
        for held, copies in reversed(self._saved.values()):
            for (table, name, buffer), copy in zip(held, copies, strict=True):
                if buffer.shape == copy.shape:
                    # Through `.data`, so that a graph that saved the buffer can still run backward.
                    buffer.data.copy_(copy)
                    table[name] = buffer

    def forget_buffers(self) -> None:
        self._saved.clear()


def _buffer_slots(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    return [
        (table, name)
        for part in modules_of(module)
        for table in [hooks.buffer_table(part)]
        for name, buffer in table.items()
        if buffer is not None and (nn.parameter.is_lazy(buffer) or buffer.numel() <= LARGEST_BUFFER)
    ]


def _can_copy(buffer: Any) -> bool:
    return type(buffer) is Tensor and buffer.layout is torch.strided and not buffer.is_inference()
