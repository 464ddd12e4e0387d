"""Notices the launches of Triton kernels, which do not pass the dispatcher."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from torchsan._compat import dispatch
from torchsan._compat.tensors import is_plain
from torchsan.core.events import KernelLaunched
from torchsan.core.monitor import Monitor, active
from torchsan.core.patches import patched, when_imported

TRITON = "triton.runtime.jit"


def install(monitor: Monitor) -> None:
    monitor.share(_patch)


def _patch(undo: ExitStack) -> None:
    def patch_triton() -> None:
        if kernels := getattr(sys.modules[TRITON], "KernelInterface", None):
            undo.enter_context(patched(kernels, "__getitem__", _with_grid))

    undo.enter_context(when_imported(TRITON, patch_triton))


def _with_grid(launcher: Callable[[Any, Any], Callable[..., Any]]) -> Callable[..., Any]:
    @dispatch.uncompiled
    def noticed(kernel: Any, grid: Any) -> Callable[..., Any]:
        launch = launcher(kernel, grid)
        monitor = None if torch.compiler.is_compiling() else active()
        # Inside a custom op the mode is off, and that op is blamed.
        if monitor is None or not monitor.thread.looking or dispatch.mode_count() != 1:
            return launch

        @dispatch.uncompiled
        def noticed_launch(*args: Any, **kwargs: Any) -> Any:
            result = launch(*args, **kwargs)
            if active() is monitor:
                tensors = list(filter(is_plain, [*args, *kwargs.values()]))
                monitor.events.publish(KernelLaunched(_name_of(kernel), tensors))
            return result

        return noticed_launch

    return noticed


def _name_of(kernel: Any) -> str:
    while hasattr(kernel, "fn"):  # Through `autotune` and `heuristics`.
        kernel = kernel.fn
    return str(getattr(kernel, "__name__", "kernel"))
