"""Tells the checks of forward passes: from a layer's op where ops are seen, else from the call."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from torchsan._compat import autograd
from torchsan._compat.ops import LAYERS
from torchsan.checks.training.run import Run
from torchsan.core import events, frames


class Outermost(NamedTuple):
    """A running module call that no other has made. It must not be kept."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: tuple[int, ...]
    """The instructions that led to it."""


def outermost_call() -> Outermost | None:
    frame: FrameType | None = sys._getframe(1)
    module_call, found, above = autograd.module_call_code(), None, []
    while frame is not None:
        above.append(id(frame.f_code) + frame.f_lasti)
        if frame.f_code is module_call:
            found, above = frame, []
        frame = frame.f_back
    if found is None:
        return None
    names = found.f_locals
    return Outermost(names["self"], names["args"], names["kwargs"], tuple(above))


def arguments_of(function: Any) -> dict[str, Any] | None:
    """The local names of the running call of one of torch's functions."""
    calls = (frame for frame in frames.running() if frame.f_code is function.__code__)
    return next((frame.f_locals for frame in calls), None)


class Forwards:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.listeners: dict[object, Callable[[], None]] = {}
        """Called at least once in each forward pass, for as long as they are in here."""
        self.on_call: list[Callable[[nn.Module], None]] = []
        """At `watch`, called before each outermost module."""
        run.monitor.rules.after(LAYERS, self._tell)
        run.monitor.events.subscribe(events.CallStarts, self._call_starts)

    def want_ops(self, *count: int) -> None:
        self._run.monitor.events.notify(events.OpsWanted(*count))

    def _tell(self, _: object = None) -> None:
        if self.listeners and not autograd.in_backward():
            for listener in list(self.listeners.values()):
                listener()

    def _call_starts(self, event: events.CallStarts) -> None:
        run, model = self._run, event.function
        if not isinstance(model, nn.Module):
            return
        if run.called.get(model) is None:
            run.called.set(model, True)
        if run.wants_ops and torch.is_grad_enabled():
            run.wants_ops = False
            self.want_ops()
        self._tell()
        for listener in self.on_call:
            listener(model)
