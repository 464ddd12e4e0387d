"""Turns calls that run no op into this family's events: clipping, `eval`, loading and the like."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from torchsan._compat import training
from torchsan.core.monitor import Monitor
from torchsan.core.notices import after, announcing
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
            undo.enter_context(patched(owner, "clip_grad_norm_", announcing(_by_accelerate)))

    undo.enter_context(patched(*training.optimizer_made(), announcing(OptimizerMade)))
    undo.enter_context(patched(*training.norm_clipping(), announcing(_by_norm)))
    undo.enter_context(patched(nn.utils, "clip_grads_with_norm_", announcing(_by_norm)))
    undo.enter_context(when_imported("accelerate.accelerator", patch_accelerate))
    undo.enter_context(patched(nn.Module, "train", announcing(_mode_set)))
    undo.enter_context(patched(nn.Module, "load_state_dict", after(_loaded)))
    # One function under both of its names, so that it can still be pickled.
    home, by_value = nn.utils.clip_grad, nn.utils.clip_grad_value_
    undo.enter_context(patched(home, "clip_grad_value_", announcing(_by_value)))
    nn.utils.clip_grad_value_ = home.clip_grad_value_
    undo.callback(setattr, nn.utils, "clip_grad_value_", by_value)


def patch_zero_grad(undo: ExitStack) -> None:
    """Only to find a line, once an update has had no gradients."""
    for owner in (Optimizer, nn.Module):
        undo.enter_context(
            patched(owner, "zero_grad", announcing(lambda *_, **__: GradientsZeroed()))
        )


def patch_schedulers(undo: ExitStack) -> None:
    """Only to find a line, once the rate is 0."""
    undo.enter_context(patched(*training.scheduler_steps(), announcing(lambda _: SchedulerSteps())))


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


def _loaded(
    monitor: Monitor, result: Any, module: nn.Module, /, state_dict: Any, *_: object, **__: object
) -> None:
    monitor.events.notify(StateLoaded(module, state_dict, result))
