"""Ops that are made of others, and refuse a dtype before a dispatch mode sees any of them.

Their kernels run above autograd, so the casts of a repair are recorded, and the backward pass
runs in the wider dtype too. That also suits ops whose gradient needs more digits than their
result has, such as `linalg.solve`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from torchsan._compat import dispatch
from torchsan.engine.kernels import failures
from torchsan.engine.monitor import Call, Kernel, active
from torchsan.engine.plans import plan_for

_REFUSING = (
    *(
        f"fft_{way}{kind}fft{axes}"
        for way in ("", "i")
        for kind in ("", "r", "h")
        for axes in ("", "2", "n")
    ),
    *("stft", "istft", "quantile", "nanquantile", "nanmean", "logdet", "nuclear_norm", "pdist"),
    *(
        "cosine_similarity",
        "linalg_cond",
        "linalg_matrix_norm",
        "linalg_matrix_rank",
        "linalg_norm",
    ),
)
_BETTER_WHOLE = (
    *("linalg_det", "linalg_slogdet", "linalg_eigh", "linalg_eigvalsh", "linalg_inv"),
    *("linalg_matrix_power", "linalg_solve", "linalg_svd", "linalg_svdvals", "ctc_loss"),
)


@functools.cache
def _overloads(names: tuple[str, ...], *, out: bool) -> list[Any]:
    packets = [getattr(torch.ops.aten, name) for name in names]
    ops = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    return [op for op in ops if dispatch.is_composite(op) and bool(plan_for(op).outs) == out]


def override_to_report(undo: ExitStack) -> None:
    _override(undo, _overloads(_REFUSING, out=False))


def override_to_repair(undo: ExitStack) -> None:
    """Apart from the others, as each override adds to the time that a guard takes to start."""
    _override(undo, _overloads(_REFUSING, out=True) + _overloads(_BETTER_WHOLE, out=False))


def _override(undo: ExitStack, ops: list[Any]) -> None:
    set_kernel = undo.enter_context(dispatch.kernel_overrides())
    for op in ops:
        set_kernel(op, dispatch.COMPOSITE, _catching(op))


def _catching(op: Any) -> Callable[[Kernel], Kernel]:
    def wrap(kernel: Kernel) -> Kernel:
        @dispatch.uncompiled
        def caught(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            monitor = active()
            if monitor is None or failures.thread.in_composite:
                return kernel(keys, *args, **kwargs)
            failures.thread.in_composite = True
            try:
                return kernel(keys, *args, **kwargs)
            except Exception as error:
                with monitor.session.contained():
                    result = failures.handle(monitor, Call(op, args, kwargs), error)
                    if result is not NotImplemented:
                        return result
                raise
            finally:
                failures.thread.in_composite = False

        return caught

    return wrap
