"""Puts back what running a model changes: its modules, their tensors, and the RNGs."""

import contextlib
import copy
import random
import sys
import weakref
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from torchsan._compat import dispatch
from torchsan._compat.modules import modules_of, parameters_of


class _Snapshot:
    """One module without its children. Weak, as a `forward` may build a loss module each time."""

    def __init__(self, module: Module) -> None:
        self.module = weakref.ref(module)
        self._class = type(module)
        self._attributes = dict(vars(module))
        values = self._attributes.values()
        self._containers = [(v, copy.copy(v)) for v in values if isinstance(v, dict | list | set)]
        self._generators = [(v, v.get_state()) for v in values if isinstance(v, torch.Generator)]
        owned = chain(parameters_of(module, recurse=False), module.buffers(recurse=False), values)
        self.tensors = [(t, type(t), t.data) for t in owned if isinstance(t, Tensor)]

    def rewind(self, module: Module) -> None:
        # A lazy module changes its class, and that of its parameters, at its first call.
        module.__class__ = self._class
        for tensor, kind, data in self.tensors:
            tensor.__class__ = kind
            if tensor.layout is torch.strided and not dispatch.is_wrapped(tensor):
                tensor.data = data
        for container, contents in [(vars(module), self._attributes), *self._containers]:
            if container or contents:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)
        for generator, state in self._generators:
            generator.set_state(state)


class ModelState:
    """Buffers are copied at once, as batch norm writes to its own unseen; weights on a write."""

    def __init__(self) -> None:
        self._snapshots: dict[int, _Snapshot] = {}
        self._memory: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._gradients: list[tuple[Tensor, Tensor]] = []

    @property
    def storages(self) -> list[Any]:
        return list(self._memory)

    def keep(self, model: Module, *_: object) -> None:
        """Remember `model` as it is now, unless it is remembered already."""
        if not self._knows(model):
            with dispatch.without_modes(), dispatch.without_torch_function():
                for module in modules_of(model):
                    if not self._knows(module):
                        self._keep(module)

    def _knows(self, module: Module) -> bool:
        return id(module) in self._snapshots and self._snapshots[id(module)].module() is module

    def _keep(self, module: Module) -> None:
        snapshot = self._snapshots[id(module)] = _Snapshot(module)
        for tensor, _, _ in snapshot.tensors:
            if (storage := _storage(tensor)) is not None:
                self._memory.setdefault(storage, None)
            if tensor.is_leaf and tensor.grad is not None:
                # So that the program can neither apply nor clear it.
                self._gradients.append((tensor, tensor.grad))
                tensor.grad = None
        for buffer in module.buffers(recurse=False):
            self.before_write(buffer)

    def before_write(self, tensor: Tensor) -> None:
        storage = _storage(tensor)
        if storage is not None and self._memory.get(storage, False) is None:
            with dispatch.without_modes():
                self._memory[storage] = storage.clone()

    def rewind(self) -> None:
        """Put back all but the gradients."""
        for storage, saved in self._memory.items():
            if saved is not None:
                if storage.nbytes() != saved.nbytes():
                    storage.resize_(saved.nbytes())
                storage.copy_(saved)
        for key, snapshot in list(self._snapshots.items()):
            if (module := snapshot.module()) is None:
                del self._snapshots[key]
            else:
                snapshot.rewind(module)

    def return_gradients(self) -> None:
        for tensor, gradient in self._gradients:
            tensor.grad = gradient


def _storage(tensor: Tensor) -> Any:
    values = None if is_lazy(tensor) else dispatch.stored_values(tensor)
    return None if values is None else values.untyped_storage()


@contextlib.contextmanager
def random_state_kept(generators: Iterable[torch.Generator] = ()) -> Iterator[None]:
    """Python's, NumPy's and torch's global state, and that of `generators`."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    with contextlib.ExitStack() as undo:
        undo.enter_context(
            torch.random.fork_rng(
                devices=range(torch.accelerator.device_count()) if accelerator else [],
                device_type=accelerator.type if accelerator else "cuda",
            )
        )
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        for generator in generators:
            undo.callback(generator.set_state, generator.get_state())
        yield
