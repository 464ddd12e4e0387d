"""The line at which a thread's grad mode was last switched off."""

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling

from torchsan._compat import dispatch
from torchsan.checks.autograd.kinds import Cut
from torchsan.core import places
from torchsan.core.monitor import active
from torchsan.core.patches import patched


class _Switched(threading.local):
    cuts: tuple[Cut, ...] = ()


switched_off = _Switched()


def patch(undo: ExitStack) -> None:
    # `no_grad` goes through the first.
    undo.enter_context(patched(torch.set_grad_enabled, "__init__", _noticing))
    undo.enter_context(patched(torch.inference_mode, "__enter__", _noticing))
    undo.enter_context(patched(torch.set_grad_enabled, "__exit__", _noticing))
    undo.enter_context(patched(torch.inference_mode, "__exit__", _noticing))
    undo.callback(setattr, switched_off, "cuts", ())


def _noticing(switch: Callable[..., Any]) -> Callable[..., Any]:
    @dispatch.uncompiled
    def noticed(*args: Any, **kwargs: Any) -> Any:
        was_on = torch.is_grad_enabled()
        result = switch(*args, **kwargs)
        if was_on != torch.is_grad_enabled() and not is_compiling():
            monitor = active() if was_on else None
            switched_off.cuts = ()
            if monitor and not monitor.thread.in_optimizer:
                file = _file_of_caller(sys._getframe(1))
                if not places.is_own(file):  # A rerun puts the mode back as it was.
                    kind = "sample" if places.is_in("torch.distributions", file) else "no_grad"
                    switched_off.cuts = (Cut(kind, monitor.sites.live(2)),)
        return result

    return noticed


def _file_of_caller(frame: FrameType) -> str:
    while frame.f_back and frame.f_code.co_filename in _SWITCHES:
        frame = frame.f_back
    return frame.f_code.co_filename


_SWITCHES = (inspect.getfile(torch.no_grad), inspect.getfile(ExitStack))
