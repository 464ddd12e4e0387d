"""Knows `p.data` for the parameter `p`, while an optimizer takes a step."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat import dispatch
from torchsan.core.monitor import Monitor
from torchsan.intercept import steps


class Weights:
    def __init__(self, monitor: Monitor) -> None:
        self._thread = monitor.thread
        self._optimizer: weakref.ref[Optimizer] | None = None
        self._by_memory: dict[Any, weakref.ref[Tensor]] | None = None
        monitor.hooks.before_update.append(self._before_update)

    def _before_update(self, optimizer: Optimizer) -> None:
        self._optimizer, self._by_memory = weakref.ref(optimizer), None

    def behind(self, tensor: Tensor) -> Tensor:
        """The parameter that `tensor` is an alias of, else `tensor` itself."""
        if not self._thread.in_optimizer or tensor.requires_grad:
            return tensor
        if self._by_memory is None:
            optimizer = self._optimizer() if self._optimizer else None
            parameters = steps.parameters(optimizer) if optimizer else []
            self._by_memory = {key: weakref.ref(p) for p in parameters if (key := _memory(p))}
        known = self._by_memory.get(_memory(tensor))
        parameter = known() if known else None
        return tensor if parameter is None else parameter


def _memory(tensor: Tensor) -> Any:
    is_plain = dispatch.stored_values(tensor) is tensor
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if is_plain else None
