"""Turns backward passes, optimizer steps and GradScaler calls into events."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchsan._compat import autograd, dispatch, hooks, needs
from torchsan._compat.tensors import tensors_in
from torchsan.core import events
from torchsan.core.monitor import Monitor, active, running_backward
from torchsan.core.patches import patched, when_imported
from torchsan.findings import SanitizerError

SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler"


class _Running(threading.local):
    optimizer: Optimizer | None = None
    frame_id = 0
    """Of the outermost `step` call. An optimizer may wrap another, or call its base class."""
    in_scaler = False


_running = _Running()


def install(monitor: Monitor) -> None:
    needs.require(needs.STEPS)
    monitor.share(_patch)
    if monitor.settings.level == "full":
        monitor.share(_patch_zero_grad)
    monitor.events.subscribe(
        events.Ending, lambda event: _leave_optimizer(monitor, look=False), first=True
    )


def _patch(undo: ExitStack) -> None:
    undo.enter_context(patched(torch.autograd, autograd.RUN_BACKWARD, _backward))
    undo.enter_context(register_optimizer_step_pre_hook(_before_step))
    undo.enter_context(register_optimizer_step_post_hook(_after_step))
    undo.enter_context(patched(torch.amp.GradScaler, "scale", _scale))
    undo.enter_context(patched(torch.amp.GradScaler, "step", _scaler_step))

    def patch_sharded() -> None:  # Its `scale` does not call the base class's.
        sharded = sys.modules[SHARDED_SCALER].ShardedGradScaler
        undo.enter_context(patched(sharded, "scale", _scale))

    undo.enter_context(when_imported(SHARDED_SCALER, patch_sharded))


def _patch_zero_grad(undo: ExitStack) -> None:
    undo.enter_context(patched(Optimizer, "zero_grad", _zero_grad))


@contextlib.contextmanager
def outside_optimizer() -> Iterator[None]:
    """For code that a hook runs in the middle of a step, and that is no part of it."""
    running, _running.optimizer = (_running.optimizer, _running.frame_id), None
    try:
        yield
    finally:
        _running.optimizer, _running.frame_id = running


def _backward(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @dispatch.uncompiled
    def checked_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        monitor = active()
        if monitor is None or autograd.in_backward() or is_compiling():
            return run_backward(roots, *args, **kwargs)
        if _running.optimizer is not None:
            _recover(monitor)
        tensors = [root for root in roots if isinstance(root, Tensor)]
        into_grad, skips = kwargs.get("accumulate_grad", False), []
        keeps_graph = bool(args[1] if len(args) > 1 else kwargs.get("keep_graph"))
        monitor.events.publish(
            events.BackwardStarts(tensors, into_grad, lambda: skips.append(True), keeps_graph)
        )
        if skips:
            return ()
        running_backward.append(monitor)
        thread, result, failed = monitor.thread, None, True
        is_outermost = not thread.inside and monitor.events.wanted(events.CallStarts)
        if is_outermost:
            thread.inside = True
            monitor.events.notify(events.CallStarts(None, (roots, *args), kwargs, True))
            monitor.look()
        try:
            result, failed = run_backward(roots, *args, **kwargs), False
            return result
        except RuntimeError as error:
            if not isinstance(error, SanitizerError):
                monitor.events.publish(events.BackwardFailed(tensors, error))
            raise
        finally:
            running_backward.remove(monitor)
            if is_outermost:
                thread.inside = False
                monitor.events.notify(events.CallEnded(result, failed))
                monitor.look()
            monitor.events.notify(events.BackwardEnded(result))

    return checked_backward


@dispatch.uncompiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    monitor = None if is_compiling() else active()
    if monitor is None:
        return None
    caller = sys._getframe(1)
    if _running.optimizer is not None:
        _recover(monitor, caller.f_back)
        if _running.optimizer is not None:
            return None
    closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
    if not callable(closure):
        _enter_optimizer(monitor, optimizer, id(caller))
        return None
    frame_id = id(caller)

    def checked_closure() -> Any:
        # The forward and backward passes run in here, and the gradients are ready after them.
        _leave_optimizer(monitor)
        loss = closure()
        _enter_optimizer(monitor, optimizer, frame_id)
        return loss

    _running.optimizer, _running.frame_id = optimizer, frame_id
    if "closure" in kwargs:
        return args, {**kwargs, "closure": checked_closure}
    return (args[0], checked_closure, *args[2:]), kwargs


@dispatch.uncompiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    monitor = None if is_compiling() else active()
    if monitor is None or _running.frame_id != id(sys._getframe(1)):
        return
    _leave_optimizer(monitor, look=False)
    monitor.session.step += 1
    monitor.session.checked["optimizer step"] += 1
    try:
        monitor.events.publish(events.UpdateEnded(optimizer))
        monitor.reporter.release("update")
    finally:
        monitor.look()


def _enter_optimizer(monitor: Monitor, optimizer: Optimizer, frame_id: int) -> None:
    monitor.events.publish(events.UpdateStarts(optimizer, _running.in_scaler))
    _running.optimizer, _running.frame_id = optimizer, frame_id
    monitor.thread.in_optimizer = True
    monitor.look()


def _leave_optimizer(monitor: Monitor, *, look: bool = True) -> None:
    _running.optimizer, _running.frame_id = None, 0
    monitor.thread.in_optimizer = monitor.thread.resting = False
    if look:
        monitor.look()


def _recover(monitor: Monitor, frame: FrameType | None = None) -> None:
    """No hook runs after a step that raised, so notice later that it has ended."""
    frame = frame or sys._getframe()
    # The id of a frame that has ended may have gone to another.
    while frame is not None and not (id(frame) == _running.frame_id and hooks.is_step(frame)):
        frame = frame.f_back
    if frame is None:
        _leave_optimizer(monitor)


def _zero_grad(zero_grad: Callable[..., None]) -> Callable[..., None]:
    def checked_zero_grad(*args: Any, **kwargs: Any) -> None:
        if not is_compiling() and _running.optimizer is not None and (monitor := active()):
            _recover(monitor)
        zero_grad(*args, **kwargs)

    return dispatch.uncompiled(checked_zero_grad)


def _scale(scale: Callable[..., Any]) -> Callable[..., Any]:
    @dispatch.uncompiled
    def checked_scale(scaler: Any, outputs: Any) -> Any:
        monitor = None if is_compiling() else active()
        if monitor is not None and scaler.is_enabled():
            monitor.scaling = True
            monitor.events.publish(events.LossScaled(list(tensors_in(outputs))))
        return scale(scaler, outputs)

    return checked_scale


def _scaler_step(step: Callable[..., Any]) -> Callable[..., Any]:
    @dispatch.uncompiled
    def checked_step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        monitor = None if is_compiling() else active()
        if monitor is None or not scaler.is_enabled():
            return step(scaler, optimizer, *args, **kwargs)
        _running.in_scaler = True
        try:
            result = step(scaler, optimizer, *args, **kwargs)
        finally:
            _running.in_scaler = monitor.scaling = False
        monitor.events.publish(events.ScalerStepped(scaler, optimizer))
        return result

    return checked_step
