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
    undo.callback(setattr, switched_off, "cuts", ())


def _noticing(switch: Callable[..., Any]) -> Callable[..., Any]:
    @dispatch.uncompiled
    def noticed(*args: Any, **kwargs: Any) -> Any:
        was_on = torch.is_grad_enabled()
        result = switch(*args, **kwargs)
        if was_on != torch.is_grad_enabled() and not is_compiling():
            monitor = active() if was_on else None
            switched_off.cuts = ()
            if monitor and not (monitor.thread.in_optimizer or _is_own(sys._getframe(1))):
                switched_off.cuts = (Cut("no_grad", monitor.sites.live()),)
        return result

    return noticed


def _is_own(frame: FrameType) -> bool:
    """Whether a rerun puts the mode back as it was."""
    while frame.f_back and frame.f_code.co_filename in _SWITCHES:
        frame = frame.f_back
    return places.is_own(frame.f_code.co_filename)


_SWITCHES = (inspect.getfile(torch.no_grad), inspect.getfile(ExitStack))
