"""The patches that only `watch` needs: outermost calls, and numbers read from tensors."""

import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx import GraphModule

from torchsan._compat import autograd, dispatch, hooks
from torchsan._compat.hooks import PLAIN_CALL
from torchsan._compat.modules import parameters_of
from torchsan.core.events import CallEnded, CallStarts, ValueRead
from torchsan.core.monitor import Monitor, active
from torchsan.core.patches import patched, when_imported


class _Running(threading.local):
    in_call = False
    compiled: tuple[FrameType, Monitor] | None = None
    has_begun = False


_running = _Running()
_is_glue: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def patch(undo: ExitStack) -> None:
    def patch_dynamo() -> None:
        start, end = hooks.compiled_boundaries()
        if hasattr(*start) and hasattr(*end):
            undo.enter_context(patched(*start, _compiled_starts))
            undo.enter_context(patched(*end, _compiled_ends))

    # Not a global forward hook: that would slow every module and make torch.compile recompile.
    undo.enter_context(hooks.around_modules(_module_call))
    undo.enter_context(when_imported(hooks.DYNAMO, patch_dynamo))
    undo.enter_context(patched(Tensor, "__float__", _read))


def patch_item(undo: ExitStack) -> None:
    undo.enter_context(patched(Tensor, "item", _read))


def _module_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (
        is_dynamo_compiling()
        or _running.in_call
        or not (monitor := _enter_module(module, args, kwargs))
    ):
        return getattr(module, PLAIN_CALL)(*args, **kwargs)
    try:
        result = getattr(module, PLAIN_CALL)(*args, **kwargs)
    except BaseException:
        _leave(monitor, None, failed=True)
        raise
    _leave(monitor, result)
    return result


dispatch.uncompiled(_module_call, callees=False)


@dispatch.uncompiled
def _enter_module(module: nn.Module, args: Any, kwargs: Any) -> Monitor | None:
    return None if _counts_as_glue(module) else _enter(module, args, kwargs)


def _counts_as_glue(module: nn.Module) -> bool:
    """A module with no weights, such as a loss. A GraphModule may be torch.compile's own."""
    if type(module).__hash__ is None:
        return False
    if (known := _is_glue.get(module)) is None:
        has_state = any(
            next(each, None) is not None for each in (parameters_of(module), module.buffers())
        )
        is_loss = (
            isinstance(module, hooks.loss_class()) and next(parameters_of(module), None) is None
        )
        is_own_graph = isinstance(module, GraphModule) and hooks.in_compiled_function()
        known = _is_glue[module] = is_loss or is_own_graph or not has_state
    return known


def _enter(function: Any, args: Any, kwargs: Any) -> Monitor | None:
    monitor = None if is_compiling() else active()
    if monitor is None or monitor.thread.inside or autograd.in_backward():
        return None
    _running.in_call = monitor.thread.inside = True
    monitor.events.notify(CallStarts(function, args, kwargs))
    monitor.look()
    return monitor


@dispatch.uncompiled
def _leave(monitor: Monitor, result: Any, failed: bool = False) -> None:
    _running.in_call = monitor.thread.inside = False
    monitor.events.notify(CallEnded(result, failed))
    monitor.look()


def _compiled_starts(ask: Callable[[], Any]) -> Callable[[], Any]:
    """A compiled function is an outermost call too."""

    @dispatch.uncompiled
    def noticed() -> Any:
        call = None if _running.in_call else hooks.compiled_arguments(sys._getframe(1))
        if call and (monitor := _enter(*call)):
            _running.compiled, _running.has_begun = (sys._getframe(1), monitor), False
        return ask()

    return noticed


def _compiled_ends(switch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @dispatch.uncompiled
    def noticed(callback: Any) -> Any:
        if (running := _running.compiled) and running[0] is sys._getframe(1):
            if _running.has_begun:
                _running.compiled = None
                running[1].look_away()  # The wrapper has put its dispatch keys back.
                _leave(running[1], *hooks.compiled_outcome(running[0]))
            _running.has_begun = True
        return switch(callback)

    return noticed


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
    if monitor is None or monitor.sees_ops or monitor.thread.looking or monitor.thread.in_optimizer:
        return
    if value != value:
        monitor.events.publish(ValueRead(tensor, "python"))
    elif monitor.log.waiting and not torch.is_grad_enabled():
        # Without training there is no update at which the op log would be read.
        with monitor.checking():
            monitor.log.read()
