"""The ways in which numbers enter and leave tensors with no op that a dispatch mode could see."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import dispatch
from torchsan._compat.tensors import tensors_in
from torchsan.core.events import Destination, ValueRead
from torchsan.core.monitor import Monitor, active
from torchsan.core.patches import patched

EXITS: list[tuple[Any, str, Destination]] = [
    (Tensor, "tolist", "python"),
    (Tensor, "numpy", "numpy"),
    (Tensor, "__repr__", "terminal"),
    (torch, "save", "file"),
]


def install(monitor: Monitor) -> None:
    monitor.share(_patch)


def _patch(undo: ExitStack) -> None:
    for owner, name, to in EXITS:
        undo.enter_context(patched(owner, name, _noticing(to)))
    undo.enter_context(patched(torch, "frombuffer", _announcing))


def _announcing(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`from_numpy` shows its result to the mode by this op, which gives its operand back."""

    @dispatch.uncompiled
    def announced(*args: Any, **kwargs: Any) -> Tensor:
        tensor = make(*args, **kwargs)
        if (monitor := active()) and monitor.thread.looking and dispatch.mode_count() == 1:
            with torch.no_grad():
                torch.ops.aten.lift_fresh.default(tensor)
        return tensor

    return announced


def _noticing(to: Destination) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def wrap(leave: Callable[..., Any]) -> Callable[..., Any]:
        @dispatch.uncompiled
        def checked(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and (monitor := active()):
                for tensor in tensors_in(args[0] if args else kwargs):
                    monitor.events.publish(ValueRead(tensor, to))
            return leave(*args, **kwargs)

        return checked

    return wrap
