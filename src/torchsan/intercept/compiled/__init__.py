"""Sees into torch.compile: wraps each graph, and has Inductor check its indices before use."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torchsan._compat import compiler, dispatch
from torchsan.core.events import PreconditionBroken
from torchsan.core.monitor import Monitor, active
from torchsan.core.patches import patched, when_imported
from torchsan.intercept.compiled import regions, sources


def install(monitor: Monitor) -> None:
    monitor.share(_patch)
    monitor.events.subscribe(PreconditionBroken, regions.precondition_broken, first=True)


def _patch(undo: ExitStack) -> None:
    def patch(*places: tuple[Callable[[], tuple[Any, str]], Callable[[Any], Any]]) -> None:
        try:
            found = [(*place(), wrap) for place, wrap in places]
        except AttributeError:
            return  # Another torch. The closing line says that compiled code was not seen.
        if all(hasattr(owner, name) for owner, name, _ in found):
            for owner, name, wrap in found:
                undo.enter_context(patched(owner, name, wrap))

    in_dynamo = functools.partial(
        patch,
        (compiler.node_maker, sources.noting),
        (compiler.backend_call, regions.wrapping),
        (compiler.inductor_call, regions.with_flag),
    )
    in_inductor = functools.partial(patch, (compiler.kernels_call, _unseen))
    undo.enter_context(when_imported(compiler.OUTPUT_GRAPH, in_dynamo))
    undo.enter_context(when_imported(compiler.OUTPUT_CODE, in_inductor))


def _unseen(call: Callable[..., Any]) -> Callable[..., Any]:
    """The mode would see only the few ATen calls between Inductor's kernels, and blame those."""

    @dispatch.uncompiled
    def unseen(kernels: Any, inputs: Any) -> Any:
        monitor = active()
        if monitor is None or monitor.mode is None:
            return call(kernels, inputs)
        # A check would leave tensors in the CUDA graph's pool, and PyTorch refuses those.
        monitor.thread.in_check = compiler.uses_cuda_graphs(kernels)
        was_on = monitor.mode.is_on()
        if was_on:
            monitor.mode.switch(False)
        try:
            return call(kernels, inputs)
        finally:
            monitor.thread.in_check = False
            if was_on:
                monitor.mode.switch(True)

    return unseen
