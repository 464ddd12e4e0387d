"""Ops that are made of others, and refuse a dtype before a dispatch mode sees any of them.

Their kernels run above autograd, so the casts of a repair are recorded, and the backward pass
runs in the wider dtype too.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from torchsan._compat import dispatch
from torchsan._compat.ops import op_info
from torchsan.checks.kernel import failures
from torchsan.core import preconditions
from torchsan.core.monitor import active
from torchsan.core.rules import Call, Kernel

_REFUSING = (
    "fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_rfft fft_rfft2 fft_rfftn fft_irfft "
    "fft_irfft2 fft_irfftn fft_hfft fft_hfft2 fft_hfftn fft_ihfft fft_ihfft2 fft_ihfftn stft istft "
    "quantile nanquantile nanmean logdet nuclear_norm pdist cosine_similarity linalg_cond "
    "linalg_matrix_norm linalg_matrix_rank linalg_norm"
)
_REPAIRED_WHOLE = (
    # Their backward pass needs more digits than their result has, or has int64 labels only.
    "linalg_det linalg_slogdet linalg_eigh linalg_eigvalsh linalg_inv linalg_matrix_power "
    "linalg_solve linalg_svd linalg_svdvals ctc_loss cross_entropy_loss nll_loss_nd "
    # A difference on the way would wrap around in an unsigned dtype, or cancel in float8.
    "l1_loss margin_ranking_loss triplet_margin_loss cosine_embedding_loss pairwise_distance "
    "trapezoid trapz cumulative_trapezoid gradient "
    # They refuse too, but are in the inner loop of many healthy programs.
    "one_hot rms_norm linalg_vecdot isfinite"
)


@functools.cache
def _overloads(names: str, *, out: bool) -> list[Any]:
    packets = [getattr(torch.ops.aten, name) for name in names.split()]
    ops = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    return [op for op in ops if dispatch.is_composite(op) and bool(op_info(op).outs) == out]


def override_to_report(undo: ExitStack) -> None:
    _override(undo, _overloads(_REFUSING, out=False))


def override_to_repair(undo: ExitStack) -> None:
    """Apart from the others, as each override adds to the time that a guard takes to start."""
    _override(undo, _overloads(_REFUSING, out=True) + _overloads(_REPAIRED_WHOLE, out=False))


def _override(undo: ExitStack, ops: list[Any]) -> None:
    set_kernel = undo.enter_context(dispatch.kernel_overrides())
    for op in ops:
        # A key takes one override, and an index check may have the composite one.
        is_taken = op in preconditions.table()
        above = [f"Autograd{key}" for key in dispatch.backend_keys()] if is_taken else None
        for key in above or [dispatch.COMPOSITE]:
            set_kernel(op, key, _catching(op))


def _catching(op: Any) -> Callable[[Kernel], Kernel]:
    def wrap(kernel: Kernel) -> Kernel:
        @dispatch.uncompiled
        def caught(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            monitor = active()
            if monitor is None or failures.thread.composite:
                return kernel(keys, *args, **kwargs)
            failures.thread.composite = op
            try:
                return kernel(keys, *args, **kwargs)
            except Exception as error:
                with monitor.session.contained():
                    result = failures.handle(monitor, Call(op_info(op), args, kwargs), error)
                    if result is not NotImplemented:
                        return result
                raise
            finally:
                failures.thread.composite = None

        return caught

    return wrap
