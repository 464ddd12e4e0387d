"""How a batch becomes the arguments of a module."""

import inspect
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchsan._compat import modules
from torchsan._compat.modules import parameters_of

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class ModelCall:
    """Calls a module with as much of each batch as its `forward` takes."""

    def __init__(self, model: Module, left_out: Callable[[str], None]) -> None:
        self._model = model
        self._left_out = left_out
        self._device = next(
            (each.device for each in chain(parameters_of(model), model.buffers())), None
        )
        inner = modules.uncompiled(model)
        if isinstance(inner, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            inner = inner.module
        scripted = isinstance(inner, torch.jit.ScriptModule)
        signature = inspect.signature((lambda *_, **__: None) if scripted else inner.forward)
        parameters = signature.parameters.values()
        kinds = {each.kind for each in parameters}
        self._names = {each.name for each in parameters}
        self._positional = [each.name for each in parameters if each.kind in _POSITIONAL]
        self._required = [
            each.name
            for each in parameters
            if each.kind in _POSITIONAL and each.default is each.empty
        ]
        self._any_count = inspect.Parameter.VAR_POSITIONAL in kinds
        self._any_name = inspect.Parameter.VAR_KEYWORD in kinds

    def __call__(self, batch: Any) -> object:
        batch = self._on_device(batch)
        if self._required == ["batch"] and not (isinstance(batch, Mapping) and "batch" in batch):
            return self._model(batch)
        if isinstance(batch, Mapping):
            return self._by_name(batch)
        if isinstance(batch, list | tuple):
            return self._by_position(batch)
        if len(self._required) > 1 and all(hasattr(batch, name) for name in self._required):
            return self._by_attribute(batch)
        return self._model(batch)

    def _by_attribute(self, batch: Any) -> object:
        """An optional argument gets only a tensor, as `size` is also a method of a graph."""
        optional = {name: getattr(batch, name, None) for name in self._names - {*self._required}}
        tensors = {name: value for name, value in optional.items() if isinstance(value, Tensor)}
        return self._model(*(getattr(batch, name) for name in self._required), **tensors)

    def _by_name(self, batch: Mapping[str, Any]) -> object:
        if len(self._required) == 1 and self._required[0] not in batch:
            return self._model(batch)
        taken = {key: batch[key] for key in batch if self._any_name or key in self._names}
        for key in batch:
            if key not in taken and isinstance(batch[key], Tensor):
                self._left_out(f"`batch[{key!r}]`")
        return self._model(**taken)

    def _by_position(self, batch: list[Any] | tuple[Any, ...]) -> object:
        fits = self._any_count or len(batch) <= len(self._positional)
        count = len(batch) if fits else max(len(self._required), 1)
        for number in range(count, len(batch)):
            self._left_out(f"`batch[{number}]`")
        return self._model(*batch[:count])

    def _on_device(self, value: Any) -> Any:
        if self._device is None or self._device.type in ("cpu", "meta"):
            return value
        if hasattr(value, "to"):
            return value.to(self._device)
        if isinstance(value, Mapping):
            return {key: self._on_device(item) for key, item in value.items()}
        return list(map(self._on_device, value)) if isinstance(value, list | tuple) else value
