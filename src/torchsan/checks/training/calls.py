"""Turns calls that run no op into this family's events: clipping, `eval`, loading and the like."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim import Optimizer

from torchsan._compat import dispatch, training
from torchsan.core.monitor import active
from torchsan.core.patches import patched, when_imported


class OptimizerMade(NamedTuple):
    optimizer: Optimizer


class Clipping(NamedTuple):
    parameters: Any
    limit: Any
    unscales: bool = False
    """The call first unscales the gradients itself."""


class ModeSet(NamedTuple):
    module: nn.Module
    training: bool


class StateLoaded(NamedTuple):
    module: nn.Module
    state: Mapping[str, Any]
    result: Any


class GradientsZeroed(NamedTuple):
    pass


class SchedulerSteps(NamedTuple):
    pass


def patch(undo: ExitStack) -> None:
    def patch_accelerate() -> None:
        # With no gradients, it never comes to torch's clipping.
        owner = getattr(sys.modules["accelerate.accelerator"], "Accelerator", None)
        if hasattr(owner, "clip_grad_norm_"):
            undo.enter_context(patched(owner, "clip_grad_norm_", _before(_by_accelerate)))

    undo.enter_context(patched(*training.optimizer_made(), _before(OptimizerMade)))
    undo.enter_context(patched(*training.norm_clipping(), _before(_by_norm)))
    undo.enter_context(patched(nn.utils, "clip_grads_with_norm_", _before(_by_norm)))
    undo.enter_context(when_imported("accelerate.accelerator", patch_accelerate))
    undo.enter_context(patched(nn.Module, "train", _before(_mode_set)))
    undo.enter_context(patched(nn.Module, "load_state_dict", _load))
    # One function under both of its names, so that it can still be pickled.
    home, by_value = nn.utils.clip_grad, nn.utils.clip_grad_value_
    undo.enter_context(patched(home, "clip_grad_value_", _before(_by_value)))
    nn.utils.clip_grad_value_ = home.clip_grad_value_
    undo.callback(setattr, nn.utils, "clip_grad_value_", by_value)


def patch_zero_grad(undo: ExitStack) -> None:
    """Only to find a line, once an update has had no gradients."""
    for owner in (Optimizer, nn.Module):
        undo.enter_context(patched(owner, "zero_grad", _before(lambda *_, **__: GradientsZeroed())))


def patch_schedulers(undo: ExitStack) -> None:
    """Only to find a line, once the rate is 0."""
    undo.enter_context(patched(*training.scheduler_steps(), _before(lambda _: SchedulerSteps())))


def _by_norm(parameters: Any, max_norm: Any, *_: object, **__: object) -> Clipping:
    return Clipping([parameters] if isinstance(parameters, Tensor) else parameters, max_norm)


def _by_value(parameters: Any = None, clip_value: Any = 0, *_: object, **__: object) -> Clipping:
    """A generator must not be used up, so it stands for all the parameters."""
    return _by_norm(parameters if isinstance(parameters, Tensor | list) else None, clip_value)


def _by_accelerate(
    accelerator: object, parameters: Any = None, max_norm: Any = 0, *_: object, **__: object
) -> Clipping:
    return _by_value(parameters, max_norm)._replace(unscales=True)


def _mode_set(module: nn.Module, mode: bool = True, *_: object, **__: object) -> ModeSet:
    return ModeSet(module, mode)


def _before(event: Callable[..., object]) -> Callable[[Any], Any]:
    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        def noticed(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                _notify(event, args, kwargs)
            return function(*args, **kwargs)

        return dispatch.uncompiled(noticed, callees=False)

    return wrap


@dispatch.uncompiled
def _notify(event: Callable[..., object], args: Any, kwargs: Any) -> None:
    if monitor := active():
        monitor.events.notify(event(*args, **kwargs))


def _load(load: Callable[..., Any]) -> Callable[..., Any]:
    @dispatch.uncompiled
    def noticed(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(module, state_dict, *args, **kwargs)
        if not torch.compiler.is_compiling() and (monitor := active()):
            monitor.events.publish(StateLoaded(module, state_dict, result))
        return result

    return noticed
