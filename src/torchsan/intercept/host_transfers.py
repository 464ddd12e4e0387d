"""The ways in which numbers enter and leave tensors with no op that a dispatch mode could see."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import dispatch
from torchsan._compat.tensors import tensors_in
from torchsan.core import measuring
from torchsan.core.monitor import Monitor, active
from torchsan.core.patches import patched

READ = "a result that the program reads"
TO_NUMPY = "a result that goes to NumPy"
SAVED = "a tensor that the program saves"
EXITS = [
    (Tensor, "tolist", READ),
    (Tensor, "numpy", TO_NUMPY),
    (Tensor, "__repr__", "a result that the program prints"),
    (torch, "save", SAVED),
]


def lists_good_values(tensor: Tensor, words: str) -> bool:
    """Whether it leaves as a Python list with some finite numbers, for the program to pick from."""
    return words == READ and bool(measuring.comparable(tensor).isfinite().any())


def install(monitor: Monitor) -> None:
    monitor.share(_patch)


def _patch(undo: ExitStack) -> None:
    for owner, name, words in EXITS:
        undo.enter_context(patched(owner, name, noticing(words)))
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


def noticing(words: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def wrap(leave: Callable[..., Any]) -> Callable[..., Any]:
        @dispatch.uncompiled
        def checked(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and (monitor := active()):
                for tensor in tensors_in(args[0] if args else kwargs):
                    monitor.fire(monitor.hooks.value_leaves, tensor, words)
            return leave(*args, **kwargs)

        return checked

    return wrap
