"""Takes back what a rerun does to the program: its writes, gradients, attributes and random numbers."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from torchsan._compat import dispatch, hooks
from torchsan._compat.modules import modules_of, parameters_of
from torchsan.core.monitor import Monitor
from torchsan.core.random_state import without_side_effects
from torchsan.core.rules import Call


class Undo(ExitStack):
    def __init__(self, inner: Monitor) -> None:
        super().__init__()
        self._inner = inner
        self._is_own = inner.tags.declare("made_in_rerun")
        self._seen: dict[int, object] = {}
        self.leaves: list[Tensor] = []
        inner.rules.before(lambda info: info.written, self._before_write)
        inner.rules.after(lambda info: not info.is_idle, self._after_op)
        self.enter_context(without_side_effects())
        self.enter_context(register_module_forward_pre_hook(lambda module, _: self.keep(module)))

    def _is_new(self, value: object) -> bool:
        is_new, self._seen[id(value)] = id(value) not in self._seen, value
        return is_new

    def keep(self, model: nn.Module) -> None:
        parts = () if id(model) in self._seen else modules_of(model)
        for module in filter(self._is_new, parts):
            self.set_gradients_aside(parameters_of(module, recurse=False))
            tables: list[Any] = [vars(module), hooks.buffer_table(module)]
            own = (value for name, value in vars(module).items() if not hasattr(nn.Module, name))
            for table in [*tables, *(value for value in own if type(value) is list)]:
                self.callback(_refill, table, table.copy())

    def set_gradients_aside(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.requires_grad and tensor.is_leaf and self._is_new(tensor):
                self.leaves.append(tensor)
                self.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None

    def _after_op(self, call: Call) -> None:
        for output in call.outputs():
            if not output.in_place:
                self._is_own.set(output.values, True)

    def _before_write(self, call: Call) -> None:
        for target in call.info.written_tensors(call.bound):
            values = dispatch.stored_values(target)
            # FSDP fills, and frees again, a storage that has no size in between.
            if values is not None and not self._is_own.get(values) and self._is_new(values):
                self.callback(self._put_back, values, values.clone())

    def _put_back(self, values: Tensor, copy: Tensor) -> None:
        if values.shape == copy.shape and values.untyped_storage().nbytes():
            with self._inner.checking():
                values.data.copy_(copy)
            self._inner.log.slots.drop(values)


def _refill(table: Any, saved: Any) -> None:
    table.clear()
    (table.extend if type(table) is list else table.update)(saved)
