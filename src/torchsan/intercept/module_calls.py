"""The patches that only `watch` needs: outermost module calls, and numbers read from tensors."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx import GraphModule

from torchsan._compat import autograd, dispatch, hooks
from torchsan._compat.hooks import PLAIN_CALL
from torchsan.core.events import ModuleCalled, ValueRead
from torchsan.core.monitor import active
from torchsan.core.patches import patched


class _Depth(threading.local):
    in_module = False


_depth = _Depth()


def patch(undo: ExitStack) -> None:
    # Not a global forward hook: that would slow every module and make torch.compile recompile.
    undo.enter_context(hooks.around_modules(_module_call))
    undo.enter_context(patched(Tensor, "__float__", _read))


def patch_item(undo: ExitStack) -> None:
    undo.enter_context(patched(Tensor, "item", _read))


def _module_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A GraphModule is torch.compile's own, and uses up its arguments."""
    if is_dynamo_compiling() or _depth.in_module or isinstance(module, GraphModule):
        return getattr(module, PLAIN_CALL)(*args, **kwargs)
    _outermost(module, args, kwargs)
    _depth.in_module = True
    try:
        return getattr(module, PLAIN_CALL)(*args, **kwargs)
    finally:
        _depth.in_module = False


dispatch.uncompiled(_module_call, callees=False)


@dispatch.uncompiled
def _outermost(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    monitor = None if is_compiling() else active()
    if monitor is not None and not autograd.in_backward():
        monitor.events.notify(ModuleCalled(module, args, kwargs))


def _read(read: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    @dispatch.uncompiled
    def noticed(tensor: Tensor) -> Any:
        value = read(tensor)
        if value != value or not tensor.is_cpu:
            _was_read(tensor, value)
        return value

    return noticed


def _was_read(tensor: Tensor, value: float) -> None:
    monitor = None if is_compiling() else active()
    # While ops are seen, the mode notices the program's reads, and makes reads of its own.
    if monitor is None or monitor.sees_ops or monitor.thread.in_optimizer:
        return
    if value != value:
        monitor.events.publish(ValueRead(tensor, "python"))
    elif monitor.log.waiting and not torch.is_grad_enabled():
        # Without training there is no update at which the op log would be read.
        with monitor.checking():
            monitor.log.read()
