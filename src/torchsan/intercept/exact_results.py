"""Ops that PyTorch computes in another way under any dispatch mode, with other last bits.

Such a call runs twice: once to be seen, and once with the mode off, for the result that is kept.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import autograd, dispatch
from torchsan._compat.ops import op_info
from torchsan._compat.tensors import tensors_in
from torchsan.core.monitor import Monitor, active
from torchsan.core.rules import Kernel

aten = torch.ops.aten


def _without_gradient(matrix: Tensor) -> bool:
    return not (matrix.requires_grad and torch.is_grad_enabled())


DIFFERS_UNDER_A_MODE: dict[Any, Callable[[dict[str, Any]], object]] = {
    aten.cross_entropy_loss.default: lambda call: (
        call.get("label_smoothing") and call.get("weight") is not None
    ),
    aten.cumprod_backward.default: lambda call: True,
    aten.linalg_eigvalsh.default: lambda call: _without_gradient(call["self"]),
    aten.linalg_svdvals.default: lambda call: _without_gradient(call["A"]),
    aten.max_pool1d.default: lambda call: not call["self"].is_floating_point(),
}
"""Composite ops, each with a test on its arguments by name."""


def install(monitor: Monitor) -> None:
    if monitor.mode is not None:
        monitor.share(patch)


def patch(undo: ExitStack) -> None:
    """A composite op is taken apart at its autograd key, before the mode could see it."""
    override = undo.enter_context(dispatch.kernel_overrides())
    for op in filter(dispatch.is_composite, DIFFERS_UNDER_A_MODE):
        for backend in dispatch.backend_keys():
            override(op, f"Autograd{backend}", functools.partial(_above_autograd, op))


def _above_autograd(op: Any, replaced: Kernel) -> Kernel:
    # Not `replaced`: that may be an override for `--fix`, which another session can take away.
    kernel = dispatch.composite_kernel(op)
    both = around(op, kernel, kernel)

    @dispatch.uncompiled
    def run(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Under a mode of the program's, a plain run computes it the other way too.
        return (both if dispatch.mode_count() == 1 else kernel)(*args, **kwargs)

    return run


def around(op: Any, seen: Kernel, unseen: Kernel) -> Kernel:
    """`seen`, with the result of `unseen` for a call that differs under a mode."""
    if op not in DIFFERS_UNDER_A_MODE:
        return seen
    info, differs = op_info(op), DIFFERS_UNDER_A_MODE[op]

    @dispatch.uncompiled
    def run(*args: Any, **kwargs: Any) -> Any:
        call = info.bind(args, kwargs)
        monitor = active() if differs(call) else None
        if monitor is None or not _matters(monitor, call):
            return seen(*args, **kwargs)
        with torch.no_grad():
            observed = seen(*args, **kwargs)
        with dispatch.without_modes():
            result = unseen(*args, **kwargs)
        with monitor.session.contained():
            vars(result.untyped_storage()).update(vars(observed.untyped_storage()))
            if not autograd.in_backward():
                monitor.sites.note_forward(monitor.sites.live())
        return result

    return run


def _matters(monitor: Monitor, call: dict[str, Any]) -> bool:
    """Under `--fix` the run that is seen may hold a repair, so its result has to stay."""
    return bool(
        monitor.thread.looking
        and not monitor.settings.fix
        and not any(each.is_meta or dispatch.is_wrapped(each) for each in tensors_in(call))
    )
