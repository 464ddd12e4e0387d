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

_TRANSFORMS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
_LINALG = (
    "cond det slogdet eigh eigvalsh inv matrix_norm matrix_power matrix_rank norm pinv solve svd "
    "svdvals"
)
_OTHERS = (
    "stft istft quantile nanquantile nanmean logdet nuclear_norm pdist cosine_similarity ctc_loss"
)


@functools.cache
def _ops() -> list[Any]:
    names = [f"fft_{name}{axes}" for name in _TRANSFORMS for axes in ("", "2", "n")]
    names += [f"linalg_{name}" for name in _LINALG.split()] + _OTHERS.split()
    packets = [getattr(torch.ops.aten, name) for name in names]
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    return [op for op in overloads if dispatch.is_composite(op)]


def override(undo: ExitStack) -> None:
    set_kernel = undo.enter_context(dispatch.kernel_overrides())
    for op in _ops():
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
